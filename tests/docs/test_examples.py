"""Each page's Python, notebook cells and `nbtune` commands run in order, in a folder of their own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autotune.config.reader import read_config
from autotune.search import budget
from nbtune.cli import main
from tests.docs.pages import PAGES, ROOT, blocks
from tests.docs.stand_ins import names_for

RUN_ELSEWHERE = {
    "docs/architecture.md": "They change the source, so test_extending.py runs them on a copy.",
    "docs/fleet.md": "Its command needs a Ray cluster, so it is left to tests/autotune/fleet.",
}
NOT_RUN = {
    "json": "tests/autotune/config reads the sample config.",
    "text": "These are signatures, with nothing to run.",
}


def steps(page):
    """Of a shell's lines only ours are run here: the others install, set up git or start benchmarks."""
    for block in blocks(page):
        if block.language == "sh":
            lines = block.code.replace("\\\n", "").splitlines()
            yield from (block._replace(code=line) for line in lines if line.startswith("nbtune "))
        elif block.language not in NOT_RUN:
            yield block


@pytest.fixture
def run_page(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell puts its own there.
    request.addfinalizer(torch.compiler.reset)

    def shell_on(names):
        shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
        config = pytest.importorskip("traitlets.config").Config(HistoryManager={"enabled": False})
        request.addfinalizer(shell.clear_instance)
        return shell.instance(user_ns=names, config=config)

    def run_page(page, on_gpu=False, seconds=2):
        parse = budget.parse_seconds
        monkeypatch.setattr(budget, "parse_seconds", lambda given: min(parse(given), seconds))
        torch.manual_seed(0)
        names = names_for(page)
        for step in steps(page):
            assert step.language in ("python", "sh"), f"Nothing runs or checks a block of {step.language!r}."
            code = step.code if on_gpu else step.code.replace("torch.cuda.is_available()", "False")
            if step.language == "sh":
                with pytest.raises(SystemExit) as stopped:
                    main(shlex.split(code, comments=True)[1:])
                assert not stopped.value.code, code
            elif step.file:
                Path(step.file).write_text(code, encoding="utf-8")
                request.addfinalizer(lambda module=Path(step.file).stem: sys.modules.pop(module, None))
            elif re.search(r"^(\w+ = )?%", code, flags=re.MULTILINE):
                shell_on(names).run_cell(code, store_history=True).raise_error()
            else:
                exec(compile(code, page, "exec"), names)
        return names

    return run_page


@pytest.mark.parametrize("page", [page for page in PAGES if page not in RUN_ELSEWHERE and any(steps(page))])
def test_the_examples_run(page, run_page):
    names = run_page(page)
    for name in ("fast", "model_compiled", "net"):
        if report := getattr(names.get(name), "report", None):
            assert not report.fallbacks and report.to_dict().get("mode") != "pending"


def test_git_merges_configs_as_the_page_says(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not all(shutil.which(program, path=path) for program in ("sh", "git", "nbtune")):
        pytest.skip("needs sh, git and the installed command")
    (set_up,) = (block.code for block in blocks("docs/config-file.md") if block.language == "sh")
    (sample,) = (block.code for block in blocks("docs/config-file.md") if block.language == "json")
    for gpu in ("Example", "Ours", "Theirs"):
        (tmp_path / gpu).write_text(sample.replace("Example GPU", gpu), encoding="utf-8")
    script = f"""
        git init -b ours; git config user.name test; git config user.email test@example.com
        {set_up}
        commit() {{ cp $1 net.tuned.json; git add .; git commit -m $1; }}
        commit Example; git switch -c theirs; commit Theirs; git switch ours; commit Ours
        git merge --no-edit theirs
    """
    environment = {"PATH": path, "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, check=True)
    assert {device.name for device in read_config(tmp_path / "net.tuned.json").sections} == {"Ours", "Theirs"}
    assert not list(tmp_path.glob(".*.lock"))


@pytest.mark.gpu
def test_the_readmes_example_runs_our_kernels(run_page):
    report = run_page("README.md", on_gpu=True, seconds=10)["fast"].report
    assert report.triton_kernels and not report.fallbacks and report.config_match == "exact"
