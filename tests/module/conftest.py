import pytest
import torch

from compiler.module import compile_model, controller_of
from compiler.program import Program
from compiler.settings import Settings


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[False, True], ids=["guarded", "frozen"])
def freeze(request):
    return request.param


@pytest.fixture
def prepared():
    """Compiles strictly for the given arguments. Returns the drop-in and its controller."""

    def prepare(model, *args, kwargs=None, **options):
        fast = compile_model(model, Settings(**{"strict": True, **options}))
        controller_of(fast).prepare(args, kwargs or {})
        return fast, controller_of(fast)

    return prepare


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
