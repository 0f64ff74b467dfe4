"""nbtune as a user gets it: from a wheel, and from git on a machine like Windows, which has no Triton."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.nbtune.installing import PACKAGES, Environment, build_wheel, commit_copy

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


@pytest.fixture
def source(tmp_path):
    commit_copy(tmp_path / "source")
    return tmp_path / "source"


def take_tour(environment):
    """Checks what is the same with and without Triton."""
    shutil.copy(HERE / "tour.py", environment.folder)
    seen = json.loads(environment.run("python", "-X", "warn_default_encoding", "tour.py").splitlines()[-1])
    assert seen["homes"] == {name: str(environment.packages / name) for name in PACKAGES}
    assert seen["tuning"]["trials"] > 0 and "Sequential" in seen["tuning"]["page"]
    for report in (seen["calls"]["report"], seen["backend"], seen["training"]):
        assert (report["mode"], report["fallbacks"], report["triton_kernels"]) == ("cpu", [], 0)
        assert report["library_calls"] > 0
    assert all("aten::conv2d" in view for view in (*seen["calls"]["profile"], seen["magics"]))
    assert all(re.search("pip install .*onnxruntime", view) for view in seen["calls"]["comparison"])
    assert "failed" not in seen["calls"]["comparison"][0]
    assert "model_compiled" in seen["magics"] and "Speed-up" in seen["magics"]
    assert seen["command_line"]["tune"][0] == 0 and "2 graphs" in seen["command_line"]["show"][1]
    return seen


def test_the_wheel_holds_the_four_packages_whole_and_works(source, tmp_path):
    files = {path.relative_to(source).as_posix() for name in PACKAGES for path in (source / name).rglob("*.*")}
    assert {"compiler/build/pool.py", "autotune/config/schema.json", "notebook_ext/templates/style.css"} <= files
    wheel = build_wheel(source, tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files

    environment = Environment(tmp_path / "user")
    environment.install(wheel)
    seen = take_tour(environment)
    assert "Triton is not installed" not in json.dumps(seen)
    assert seen["generated_kernels"]["interpreter"]["triton_kernels"] == 1
    assert seen["generated_kernels"]["target"]["builds"] == 1

    shown = environment.run("nbtune", "demo")
    assert "pip install torchvision" in shown and "@triton.jit" in shown
    assert re.search(r"interpreter.*Error.* [1-9]\d* generated kernels.*need a GPU", shown, re.DOTALL)


def test_an_install_from_git_works_without_triton_or_posix(source, tmp_path):
    environment = Environment(tmp_path / "user", without=["triton"])
    environment.install(f"git+{source.as_uri()}")
    shutil.copy(HERE / "as_on_windows.py", environment.packages)
    (environment.packages / "as_on_windows.pth").write_text("import as_on_windows")

    seen = take_tour(environment)
    notes = [report["notes"] for report in (seen["calls"]["report"], seen["backend"], seen["training"])]
    assert all("Triton is not installed" in str(shown) for shown in (*notes, *seen["calls"]["card"], seen["magics"]))
    assert all("need Triton" in error and "\n" not in error for error in seen["generated_kernels"].values())

    shown = environment.run("nbtune", "demo")
    assert "@triton.jit" in shown and "Skipped: Triton is not installed" in shown
    shown = environment.run("nbtune", "doctor")
    assert re.search(r"note +triton +not installed", shown) and "C compiler" not in shown
