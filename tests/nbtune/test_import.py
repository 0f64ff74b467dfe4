import os
import subprocess
import sys
from pathlib import Path

import pytest

import nbtune


def run_python(code, folder):
    environment = os.environ | {"PYTHONPATH": str(Path(nbtune.__file__).parent.parent)}
    return subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)


def test_importing_loads_no_library(tmp_path):
    code = "import sys, nbtune; print({'torch', 'triton', 'optuna', 'IPython', 'jinja2'} & set(sys.modules))"
    assert run_python(code, tmp_path).stdout == "set()\n"


def test_importing_is_quick_and_leaves_torch_as_it_was(tmp_path):
    code = """
import os, time, warnings, torch, IPython
from torch.backends import cuda, cudnn

def settings():
    return (
        torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(), cuda.matmul.allow_tf32,
        cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(),
        cudnn.allow_tf32, cudnn.benchmark, cudnn.enabled, torch.backends.mha.get_fastpath_enabled(),
        torch.get_rng_state().tolist(), dict(os.environ), list(warnings.filters),
    )

shell, touched = IPython.InteractiveShell.instance(), []
for name in ("_lazy_init", "is_available", "device_count"):
    setattr(torch.cuda, name, lambda name=name: touched.append(name))
before, began = settings(), time.thread_time()  # Unlike the clock's time, it holds on a busy machine.
import nbtune
seconds = time.thread_time() - began
shell.run_line_magic("load_ext", "nbtune")
from autotune import autotune
assert settings() == before and not touched and not torch.cuda.is_initialized(), touched
print(seconds)
"""
    result = run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 0.3


@pytest.mark.parametrize(
    ("file", "code"),
    [
        *(
            (file, "import nbtune")
            for file in ("compiler.py", "autotune.py", "notebook_ext.py", "compiler/__init__.py")
        ),
        ("compiler.py", "from autotune import autotune"),
    ],
)
def test_a_users_file_that_hides_one_of_our_packages_is_named_and_not_run(file, code, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("print('ran')")
    result = run_python(code, tmp_path)
    assert f"{tmp_path / file.removesuffix('/__init__.py')} hides nbtune's own package" in result.stderr
    assert result.stdout == ""


def test_a_notebook_that_has_imported_such_a_file_is_told_in_one_line_to_restart(tmp_path):
    (tmp_path / "compiler.py").touch()
    code = "import compiler, IPython; IPython.InteractiveShell.instance().run_cell('%load_ext nbtune')"
    [line] = run_python(code, tmp_path).stdout.splitlines()
    assert f"{tmp_path / 'compiler.py'} hides" in line and line.endswith("restart Python.")


def test_such_a_file_does_no_harm_if_it_appears_later(tmp_path):
    code = """
import importlib, pathlib, nbtune
for name in ("compiler", "autotune", "notebook_ext"):
    pathlib.Path(f"{name}.py").write_text("raise SystemExit('ran')")
importlib.invalidate_caches()
import torch
report = nbtune.compile(torch.tanh, torch.randn(777), target="sm86", strict=True).report
print(report.builds, "tanh" in report._repr_html_())
"""
    result = run_python(code, tmp_path)
    assert result.stdout == "1 True\n", result.stderr


def test_a_data_folder_of_the_same_name_hides_nothing(tmp_path):
    (tmp_path / "autotune").mkdir()
    assert run_python("import nbtune", tmp_path).returncode == 0


def test_the_public_names():
    from autotune import autotune

    assert nbtune.autotune is autotune
    assert all(callable(getattr(nbtune, name)) for name in nbtune.__all__)
    assert not hasattr(nbtune, "absent")


def test_the_views_are_found_by_those_who_import_only_autotune(tmp_path):
    code = "from autotune.report.report import Report; Report('Net').save('net.html')"
    assert run_python(code, tmp_path).stderr == "" and "Net" in (tmp_path / "net.html").read_text()


def test_loading_the_magics_does_not_wait_for_torch(tmp_path):
    code = "import sys, IPython; IPython.InteractiveShell.instance().run_line_magic('load_ext', 'nbtune')"
    assert run_python(f"{code}; print('torch' in sys.modules)", tmp_path).stdout == "False\n"


def test_the_first_search_of_a_process_keeps_nothing_of_its_caller(tmp_path):
    code = """
import gc, weakref, torch, nbtune

def tune():
    model, x = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8)
    assert nbtune.autotune(model, x, trials=1, budget=None, config="tuned.json", strict=True).report.studies
    return weakref.ref(model), weakref.ref(x)

held = tune()
gc.collect()
print([each() for each in held])
"""
    assert run_python(code, tmp_path).stdout.endswith("[None, None]\n")
