import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nbtune
from autotune.config import DeviceKey
from nbtune.cli import doctor
from tests.autotune.config.samples import SAMPLE, kernel, save


def run_without_torch(*arguments):
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('nbtune', run_name='__main__')"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=300)


def line_about(subject, out):
    return next(" ".join(line.split()) for line in out.splitlines() if f"  {subject}  " in line)


def test_version_and_help(run):
    assert run("--version") == (0, f"nbtune {nbtune.__version__}\n", "")
    assert all(f"  {command} " in run("-h").out for command in ("tune", "config", "doctor", "demo"))
    assert run("tnue").status == 2


@pytest.mark.parametrize("line", ["from compiler import make", "import compiler; compiler.make"])
def test_tune_names_a_neighbour_that_our_package_hides(run, line):
    Path("compiler.py").write_text("def make(): ...")
    Path("uses_compiler.py").write_text(line)
    status, _, err = run("tune", "uses_compiler.py:make")
    assert status == 2
    assert f"{Path('compiler.py').resolve()} has the name of one of nbtune's packages" in err


def test_doctor_on_a_working_installation(run):
    status, out, _ = run("doctor")
    assert (status, out.splitlines()[-1]) == (0, "No problems found.")
    assert line_about("torch", out) == f"ok torch {torch.__version__}"
    assert line_about("ray", out).startswith(("ok ray 2.", "note ray not installed"))


@pytest.mark.gpu
def test_doctor_names_the_gpu(run):
    assert line_about("GPU 0", run("doctor").out).startswith(f"ok GPU 0 {torch.cuda.get_device_name(0)}")


def test_doctor_names_a_damaged_default_config(run):
    Path("cache").mkdir()
    Path("cache/tuned.json").write_text("{")
    status, out, _ = run("doctor")
    assert status == 1
    assert "truncated" in line_about("default config", out)


def test_doctor_names_an_unusable_cache_and_a_missing_compiler(run, monkeypatch):
    Path("cache").touch()
    monkeypatch.setenv("CC", os.path.abspath("absent-cc"))
    status, out, _ = run("doctor")
    assert status == 1
    assert "NBTUNE_CACHE_DIR" in line_about("cache", out)
    assert "absent-cc" in line_about("C compiler", out)


@pytest.mark.parametrize(("version", "status"), [("2.9.1", "problem"), ("2.11.0+cu128", "ok"), ("2.15.0a0", "note")])
def test_doctor_knows_the_supported_versions(monkeypatch, version, status):
    monkeypatch.setattr(torch, "__version__", version)
    assert doctor._required("torch").status == status


def test_doctor_says_that_only_the_explorer_needs_ipywidgets(run, monkeypatch):
    installed = doctor.metadata.version
    monkeypatch.setattr(doctor.metadata, "version", lambda name: installed("absent" if name == "ipywidgets" else name))
    assert "needed only for report.explore()" in line_about("ipywidgets", run("doctor").out)


def test_doctor_works_without_torch():
    result = run_without_torch("doctor")
    assert (result.returncode, result.stderr) == (1, "")
    assert line_about("torch", result.stdout) == "problem torch not installed: pip install torch"


def test_a_terminal_that_knows_only_ascii(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    path = save(tmp_path / "net.json", kernel(label="caf\xe9"), device=DeviceKey("\u663e", "sm90"))
    out = run_without_torch("config", "show", path).stdout
    assert r"caf\xe9" in out and r"\u663e" in out


def test_config_commands_do_not_wait_for_torch():
    result = run_without_torch("config", "show", SAMPLE)
    assert (result.returncode, result.stderr) == (0, "")
