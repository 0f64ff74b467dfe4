import pytest

from compiler.engine.program import Program


@pytest.fixture
def runs(monkeypatch):
    """Gains an item whenever a compiled program runs, since an eager answer would pass for a compiled one."""
    seen, run = [], Program._run
    monkeypatch.setattr(Program, "_run", lambda self, tensors: (seen.append(id(self)), run(self, tensors))[1])
    return seen
