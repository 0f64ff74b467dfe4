import pytest

from compiler.engine.program import Program
from compiler.frontend.dynamo.frames_private import Frame


@pytest.fixture
def launches(monkeypatch):
    """For each run of a program, how many generated kernels it launched."""
    counts, run = [], Program._run

    def counting(program, tensors):
        counts.append(program.executable.triton_kernels)
        return run(program, tensors)

    monkeypatch.setattr(Program, "_run", counting)
    return counts


@pytest.fixture
def traces(monkeypatch):
    """An item for each frame that Dynamo traces."""
    found, trace = [], Frame.trace
    monkeypatch.setattr(Frame, "trace", lambda frame, *args: found.append(frame.code) or trace(frame, *args))
    return found
