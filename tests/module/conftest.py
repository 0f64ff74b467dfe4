import pytest
import torch

from compiler.program import Program


@pytest.fixture
def runs(monkeypatch):
    """Gains an item whenever a compiled program runs, since an eager answer would pass for a compiled one."""
    seen = []
    call, bind = Program.__call__, Program.bind

    def counted(run, program):
        def run_and_count(tensors):
            depth = len(seen)
            outputs = run(tensors)
            seen[depth:] = [id(program)]
            return outputs

        return run_and_count

    monkeypatch.setattr(Program, "__call__", lambda self, tensors: counted(call.__get__(self), self)(tensors))
    monkeypatch.setattr(Program, "bind", lambda self, tensors: counted(bind(self, tensors), self))
    return seen


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield
