import pytest

from compiler.engine.program import Program


@pytest.fixture
def launches(monkeypatch):
    """For each run of a program, how many generated kernels it launched."""
    counts, run = [], Program._run

    def counting(program, tensors):
        counts.append(program.executable.triton_kernels)
        return run(program, tensors)

    monkeypatch.setattr(Program, "_run", counting)
    return counts
