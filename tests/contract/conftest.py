"""Each case runs guarded and frozen, in the interpreter and on a GPU.

Most make three or more calls, so that warm-up, capture and replay are all checked.
"""

import pytest
import torch

from compiler.module import compile_model, controller_of
from compiler.settings import Settings


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Unlike the shared one, it leaves TF32 as users have it."""
    return request.param


@pytest.fixture(params=[False, True], ids=["guarded", "frozen"])
def freeze(request):
    return request.param


@pytest.fixture
def compiled(device, freeze, monkeypatch):
    """Running eagerly would pass every case, so each model must also launch generated kernels."""
    executor = "interpreter" if device == "cpu" else "auto"
    controllers = []

    def compile_for(model, args, kwargs=None):
        fast = compile_model(model, Settings(freeze=freeze, strict=True, executor=executor, compile_after=0))
        controllers.append(controller_of(fast))
        controllers[-1].prepare(args, kwargs or {})
        assert sum(program.executable.triton_kernels for program in controllers[-1].programs) > 0
        return fast

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    with torch.no_grad():
        yield compile_for
    for controller in controllers:
        assert [fallback for fallback in controller.fallbacks if fallback.kind != "graph_break"] == []
        kernel_fallbacks = [fallback for program in controller.programs for fallback in program.executable.fallbacks]
        assert [fallback for fallback in kernel_fallbacks if fallback.kind == "failed"] == []
