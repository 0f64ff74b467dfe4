"""Each case runs guarded and frozen, in the interpreter and on a GPU.

Most make three or more calls, so that warm-up, capture and replay are all checked.
"""

import pytest
import torch

from tests.compiler.frontend.support import prepared
from tests.models.support import executor_for


@pytest.fixture
def compiled(device, freeze):
    """Running eagerly would pass every case, so each model must also launch generated kernels."""
    controllers = []

    def compile_for(model, args, kwargs=None):
        options = {"freeze": freeze, "executor": executor_for(device), "compile_after": 0}
        fast, controller = prepared(model, *args, kwargs=kwargs, **options)
        controllers.append(controller)
        assert sum(program.executable.triton_kernels for program in controller.programs) > 0
        return fast

    with torch.no_grad():
        yield compile_for
    for controller in controllers:
        assert [fallback for fallback in controller.fallbacks if fallback.kind != "graph_break"] == []
        kernel_fallbacks = [fallback for program in controller.programs for fallback in program.executable.fallbacks]
        assert [fallback for fallback in kernel_fallbacks if fallback.kind == "failed"] == []
