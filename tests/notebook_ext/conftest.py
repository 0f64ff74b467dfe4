import sys
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("IPython") else ["test_*.py"]

SETUP = """
import torch
from torch import nn
net = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()
x = torch.randn(4, 8)
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A terminal's IPython, with a model and an input."""
    from IPython.core.interactiveshell import InteractiveShell
    from torch._dynamo.symbolic_convert import _import_module
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell puts its own there.
    _import_module.cache_clear()  # Dynamo would keep to an earlier shell's `__main__`.
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), colors="nocolor")
    shell.run_cell(SETUP, store_history=True).raise_error()
    yield shell
    held = list(shell.user_ns.values())  # Dynamo deletes its own globals when their code is freed.
    shell.reset(new_session=False)
    del held
    InteractiveShell.clear_instance()
