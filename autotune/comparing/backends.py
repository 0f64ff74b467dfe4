"""Maps the backend names that users give to their implementations."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from autotune import api
from autotune.comparing.contender import Backend, Contender, NoResultError
from autotune.comparing.onnx_runtime import onnx_runtime
from autotune.comparing.results import EAGER
from autotune.comparing.subject import Subject, uncompiled
from autotune.comparing.torch_compile import tensorrt, through_dynamo
from autotune.measure.memory import kept_bytes
from compiler.frontend import controller_of
from compiler.support.errors import UsageError

# The slowest to compile comes last, where an interrupt loses least.
DEFAULTS = ("inductor", "inductor:reduce-overhead", "nbtune", "onnxruntime", "tensorrt", "inductor:max-autotune")

_INDUCTOR_MODE = re.compile(r"(?:inductor\W)?(default|reduce-overhead|max-autotune|max-autotune-no-cudagraphs)")
_RUNTIMES: dict[str, Backend] = {
    **dict.fromkeys(("onnxruntime", "onnx", "onnxrt", "ort"), onnx_runtime),
    **dict.fromkeys(("tensorrt", "torch-tensorrt", "trt"), tensorrt),
}


def resolve(backends: object, nbtune_options: dict[str, Any]) -> dict[str, Backend]:
    """The backends to compare, by row name. Eager is always the first."""
    given = DEFAULTS if backends is None else backends
    if isinstance(given, str):
        given = given.split(",")
    found: dict[str, Backend] = {EAGER: _eager}
    for backend in given if isinstance(given, Iterable) else [given]:
        if isinstance(backend, str):
            if name := backend.strip():
                found.setdefault(name, _named(name, nbtune_options))
        elif callable(backend):
            name = getattr(backend, "__name__", type(backend).__name__)
            found[f"{name} ({len(found)})" if name in found else name] = partial(through_dynamo, backend=backend)
        else:
            raise UsageError(f"backends holds {backend!r}. Give names, such as backends=['inductor', 'nbtune'].")
    return found


def _named(name: str, nbtune_options: dict[str, Any]) -> Backend:
    spelled = name.lower().replace("_", "-")
    if spelled == "nbtune":
        return partial(_nbtune, **nbtune_options)
    if match := _INDUCTOR_MODE.fullmatch(spelled):
        return partial(through_dynamo, backend="inductor", mode=match[1])
    return _RUNTIMES.get(spelled) or partial(_registered, name=name)


@contextmanager
def _eager(subject: Subject) -> Iterator[Contender]:
    with uncompiled():
        with subject.protected():
            subject.model(*subject.args, **subject.kwargs)
        yield Contender(subject.model)


def _registered(subject: Subject, name: str) -> AbstractContextManager[Contender]:
    if name not in torch.compiler.list_backends(exclude_tags=()):
        known = ", ".join(dict.fromkeys([*DEFAULTS, *torch.compiler.list_backends()]))
        raise NoResultError("missing", f"No backend has this name. Import its package first, or choose from: {known}.")
    return through_dynamo(subject, name)


@contextmanager
def _nbtune(subject: Subject, budget: float | str | None, **options: Any) -> Iterator[Contender]:
    make = api.compile if budget is None else partial(api.autotune, budget=budget)
    fast = make(subject.model, subject.args, kwargs=subject.kwargs, **options)
    report = fast.report
    if report.interrupted:
        raise KeyboardInterrupt
    fallbacks = [f"{item.op}: {item.reason}" for item in report.fallbacks]
    if report.mode == "eager":
        reason = " ".join([*fallbacks[:1], *report.notes[-1:]])
        raise NoResultError("fell_back", reason if "eagerly" in reason else f"The model ran eagerly. {reason}".strip())
    notes = [f"{report.triton_kernels} generated kernels and {report.library_calls} library calls."]
    if report.mode == "cpu":
        notes = ["Without a GPU its plan runs on torch's own kernels."]
    if fallbacks:
        notes.append(f"Fallback 1 of {len(fallbacks)}: {fallbacks[0]}")
    with subject.protected():
        fast(*subject.args, **subject.kwargs)
    yield Contender(fast, notes, kept_bytes=kept_bytes(controller_of(fast).programs))
