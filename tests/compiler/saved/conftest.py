import pytest
import torch

import nbtune
from tests.compiler.saved.support import compiled


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def path(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models" / "net.nbt"


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """Call it to become a machine that has never seen the file."""
    return lambda: monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path / "other cache"))


@pytest.fixture
def reloaded(path, cold):
    """Compiles, saves, and loads as another machine would."""

    def run(model, *args, executor="auto", freeze=True, **kwargs):
        compiled(model, *args, kwargs=kwargs, executor=executor, freeze=freeze).save(path)
        cold()
        return nbtune.load(path, strict=True, executor=executor)

    return run
