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


@pytest.mark.parametrize("file", ["compiler.py", "autotune.py", "compiler/__init__.py"])
def test_a_users_file_that_hides_one_of_our_packages_is_named_and_not_run(file, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("print('ran')")
    result = run_python("import nbtune", tmp_path)
    assert f"{tmp_path / file.removesuffix('/__init__.py')} hides nbtune's own package" in result.stderr
    assert result.stdout == ""


def test_a_data_folder_of_the_same_name_hides_nothing(tmp_path):
    (tmp_path / "autotune").mkdir()
    assert run_python("import nbtune", tmp_path).returncode == 0


def test_the_public_names():
    from autotune import autotune

    assert nbtune.autotune is autotune
    assert all(callable(getattr(nbtune, name)) for name in nbtune.__all__)
    assert not hasattr(nbtune, "absent")


def test_the_views_are_found_by_those_who_import_only_autotune(tmp_path):
    code = "from autotune.report import Report; Report('Net').save('net.html')"
    assert run_python(code, tmp_path).stderr == "" and "Net" in (tmp_path / "net.html").read_text()


def test_loading_the_magics_does_not_wait_for_torch(tmp_path):
    code = "import sys, IPython; IPython.InteractiveShell.instance().run_line_magic('load_ext', 'nbtune')"
    assert run_python(f"{code}; print('torch' in sys.modules)", tmp_path).stdout == "False\n"
