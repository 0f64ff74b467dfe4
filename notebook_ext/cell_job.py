"""The parts of a cell that are a job: a pipeline's call, `generate()`, a function that runs models, or a training loop.

Those run compiled as the cell runs, since a second run could not be had without repeating their effects.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from compiler.frontend import find_controller, is_job
from compiler.frontend.dropin import module_for
from compiler.frontend.jobs.job import Job
from compiler.frontend.jobs.methods import JOB, as_job
from compiler.support.source_files import is_installed, is_standard_library


class CellJob:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.turns = 0
        """How many of the cell's calls and loops have called a module."""
        self._subject: tuple[str, Any] | None = None
        self._steps: dict[Any, Any] = {}

    @contextlib.contextmanager
    def running(self, subject: tuple[str, Any] | None = None) -> Iterator[None]:
        """One run of the job. `subject` is the name and the value of the object that is called, if any."""
        with self.job.running() as run:
            yield
        if run.has_called:
            self.turns, self._subject = self.turns + 1, subject

    def step(self, function: Any) -> Any:
        """A function that a loop calls for each training step is compiled as a whole."""
        if function not in self._steps:
            self._steps[function] = self.job.compiled_function(function)
        return self._steps[function].compiled

    def result(self) -> tuple[str, Any]:
        """The name that the cell knows the job's main object by, and that object's compiled form."""
        name, subject = self._subject or ("", None)
        if subject is not None and not isinstance(subject, nn.Module):
            return name, as_job(subject, self.job)
        if subject is not None:
            return name, module_for(self.job.controller_for(subject), self.job)
        part = max((each for each in self.job.parts if each.controller()), key=lambda each: _weight(each.controller()))
        controller: Any = part.controller()
        is_module = isinstance(controller.model, nn.Module)
        return part.name, module_for(controller, self.job) if is_module else controller.compiled


def trains(loop: ast.AST) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in ast.walk(loop))


def is_training_step(callee: Any) -> bool:
    """Whether it is a function of the user's that calls `backward()` once."""
    if not inspect.isfunction(callee) or not _is_users(code := inspect.unwrap(callee).__code__):
        return False
    return "backward" in code.co_names and not any(step.opname == "FOR_ITER" for step in dis.get_instructions(code))


def holder_of(callee: Any, has_tensors: bool) -> Any:
    """The object that a job's call is made on. None if the call is not that of an object's job."""
    holder = callee.__self__ if inspect.ismethod(callee) else callee
    if find_controller(holder) or JOB in vars(type(holder)):
        return None
    if isinstance(holder, nn.Module):  # Its other methods on tensors are compiled as functions.
        is_own = holder is not callee and not hasattr(nn.Module, callee.__name__)
        return holder if is_own and (callee.__name__ == "generate" or not has_tensors) else None
    is_users_method = holder is not callee and has_tensors and _is_users(getattr(callee, "__code__", None))
    return holder if not is_users_method and is_job(holder) else None


def may_run_models(callee: Any, has_tensors: bool) -> bool:
    """Whether it is a function of the user's, called without tensors, such as `train(model, loader)` or `main()`."""
    return inspect.isfunction(callee) and not has_tensors and _is_users(callee.__code__)


def _is_users(code: Any) -> bool:
    return code is not None and not (is_installed(code.co_filename) or is_standard_library(code.co_filename))


def _weight(controller: Any) -> float:
    model = controller.model
    return sum(each.numel() for each in model.parameters()) if isinstance(model, nn.Module) else float("inf")
