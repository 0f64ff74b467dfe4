"""These cases use only the public API. Most are right on the example, and could go wrong only in a later call."""

from contextlib import contextmanager

import pytest
import torch

import nbtune
from tests.contract.public.support import assert_compiled
from tests.models.support import executor_for


@contextmanager
def _compiling(**settings):
    """Gives a strict `nbtune.compile`, and afterwards checks the report of each model that it made."""
    made = []

    def compile_for(model, inputs=None, kwargs=None, may_run_eagerly=False, **options):
        fast = nbtune.compile(model, inputs, kwargs, strict=True, **settings, **options)
        made.append((fast, may_run_eagerly))
        return fast

    yield compile_for
    for fast, may_run_eagerly in made:
        assert_compiled(fast.report, may_run_eagerly)


@pytest.fixture
def compiled(device, freeze):
    """Guarded and frozen, in the interpreter and on a GPU. The case runs under `no_grad`."""
    with _compiling(freeze=freeze, executor=executor_for(device), compile_after=0) as compile_for, torch.no_grad():
        yield compile_for


@pytest.fixture(params=["interpreter", "auto"])
def executor(request):
    return request.param


@pytest.fixture
def compiled_on_cpu(executor):
    """Also with the default settings, since the interpreter leaves out the timing, which repeats a call."""
    settings = {"executor": executor, "compile_after": 0} if executor == "interpreter" else {}
    with _compiling(**settings) as compile_for:
        yield compile_for
