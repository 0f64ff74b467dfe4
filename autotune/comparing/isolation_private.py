"""Runs `torch.compile` without changing the user's Dynamo state. Uses torch's private API."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo import eval_frame as _eval_frame
from torch._dynamo import config as _config
from torch._dynamo import convert_frame as _convert_frame
from torch._dynamo import pgo as _pgo
from torch._dynamo import utils as _utils
from torch._dynamo.guards import DeletedGuardManagerWrapper

Compiler = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]

_SETTINGS = {
    "suppress_errors": False,  # It would turn a backend's failure into eager's time.
    # The user's own versions of a function count towards these.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}
_GRAPH_MANAGERS = "tree_manager_containers"


def compiler_of(backend: str | Compiler, mode: str | None, options: dict[str, Any] | None) -> Compiler:
    """What `torch.compile` would hand its graphs to."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, False)
    return torch._TorchCompileWrapper(backend, mode, options, False)


def skipped_cuda_graphs() -> int:
    return _utils.counters["inductor"]["cudagraph_skips"]


@contextlib.contextmanager
def leaving_no_trace(is_ours: Callable[[Any], bool]) -> Iterator[None]:
    """On exit, drop what the backends that `is_ours` accepts compiled. `reset()` would drop the user's code too."""
    seen_sizes, _pgo._CODE_STATE = _pgo._CODE_STATE, None  # They decide which of the user's sizes become dynamic.
    try:
        with _config.patch(_SETTINGS), _own_cuda_graphs():
            yield
    except KeyboardInterrupt:
        _forget_builds()
        raise
    finally:
        _pgo._CODE_STATE = seen_sizes
        _forget_versions(is_ours)


def _forget_builds() -> None:
    """A notebook's Stop also kills the C++ compiler, and Inductor would remember that failure for the process."""
    if inductor := sys.modules.get("torch._inductor.utils"):
        inductor.clear_caches()


def _forget_versions(is_ours: Callable[[Any], bool]) -> None:
    for code in filter(None, [reference() for reference in _convert_frame.input_codes.seen]):
        entries = _eval_frame._debug_get_cache_entry_list(code)
        ours = [entry for entry in entries if is_ours(getattr(entry.backend, "compiler_fn", None))]
        if ours and len(ours) == len(entries):
            _eval_frame.reset_code(code)
            continue
        for entry in ours:
            if (state := entry.guard_manager.extra_state) is not None:
                deleted: Any = DeletedGuardManagerWrapper("nbtune.compare has finished with it")
                # A version that belongs to another object does not count towards the limit of 8.
                deleted.id_matched_objs = {"<compare>": weakref.ref(DeletedGuardManagerWrapper)}
                state.invalidate(entry, deleted)


@contextlib.contextmanager
def _own_cuda_graphs() -> Iterator[None]:
    """Give Inductor's CUDA graphs a pool of their own. Its usual one never shrinks, and calls overwrite outputs."""
    users = dict(_graph_managers())
    _graph_managers().clear()
    try:
        yield
    finally:
        managers = _graph_managers()
        ours = [container.tree_manager for container in managers.values()]
        managers.clear()
        managers.update(users)
        for manager in filter(None, ours):
            manager.shutdown()


def _graph_managers() -> dict[int, Any]:
    return torch._C._get_obj_in_tls(_GRAPH_MANAGERS) if torch._C._is_key_in_tls(_GRAPH_MANAGERS) else {}


@contextlib.contextmanager
def leaving_no_buffer_hook() -> Iterator[None]:
    """Remove the global hook that a failed export leaves in torch 2.11. It holds the model and breaks graphs."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - before:
            del hooks[key]
