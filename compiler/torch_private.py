"""Private names of torch that are quick to import. Dynamo's and AOTAutograd's are in `tracing_private`."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._decomp import get_decompositions
from torch.nn.modules import module as _module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "get_decompositions", "pytree"]

any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
fp32_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
"""Takes a backend and an op. Unlike `allow_tf32`, it never objects to how the flag was set."""

call_module = nn.Module._call_impl
"""`Module.__call__` without the detour that `Module.compile()` installs."""

fused_multi_head_attention = torch._native_multi_head_attention
fused_encoder_layer = torch._transformer_encoder_layer_fwd

CHANGING_WEIGHTS = ("load_state_dict", "_apply")
"""The methods of a module behind which its weights change. `to()`, `half()` and their kin all call the second."""

copy_each, multiply_each = torch._foreach_copy_, torch._foreach_mul

backward_retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_dispatch_modes = torch._C._len_torch_dispatch_stack
_innermost_transform = torch._C._functorch.peek_interpreter_stack
_jit_trace = torch._C._get_tracing_state


def forget_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def abandon_graph_pool(device: torch.device, pool: Any) -> None:
    """After a failed capture the allocator still takes it to be under way, and frees no memory ever again."""
    with contextlib.suppress(RuntimeError):  # A release that tidies up by itself has nothing to end.
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def spare_dynamo_import(mode: TorchDispatchMode) -> None:
    """A mode hides itself from Dynamo, and would take a second or two to import it for that alone."""
    if "torch._dynamo" not in sys.modules:
        vars(mode)["__torch_dispatch__"] = inspect.unwrap(type(mode).__torch_dispatch__).__get__(mode)


@contextlib.contextmanager
def leaving_no_buffer_hook() -> Iterator[None]:
    """When export fails, torch 2.11 leaves a global hook behind, which holds the model and breaks later graphs."""
    hooks = _module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        yield
    finally:
        for key in hooks.keys() - before:
            del hooks[key]


def was_written_to(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Eager code takes the branches that it keeps for when it is traced."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that this call of an ATen op writes to."""
    if is_higher_order(op) or (not op._schema.is_mutable and "norm" not in op.__name__):
        return []
    arguments = op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    names = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if not names and (given.get("training") or given.get("use_input_stats")):
        names = ["running_mean", "running_var"]  # Batch norm's schema keeps quiet about these.
    return [leaf for name in names for leaf in pytree.tree_leaves(given.get(name)) if isinstance(leaf, torch.Tensor)]


def convolve_without_tf32(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`aten.convolution`, whatever cuDNN's flag says."""
    flags = {"benchmark": False, "deterministic": False, "cudnn_enabled": torch.backends.cudnn.enabled}
    return torch.ops.aten._convolution.default(*args, **kwargs, **flags, allow_tf32=False)


def is_observed() -> bool:
    """Whether a tracer, a dispatch mode or a transform such as `vmap` expects to see each op."""
    return bool(_dispatch_modes() or _innermost_transform() is not None or _jit_trace())


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def enables_gradients(node: torch.fx.Node) -> bool:
    """Whether this node of Dynamo's or export's graph opens a region of `enable_grad`."""
    is_switch = getattr(node.target, "__name__", "") in ("_set_grad_enabled", "wrap_with_set_grad_enabled")
    return is_switch and bool(node.args[0])


def final_grad_mode(graph: torch.fx.Graph, initial: bool) -> bool:
    """Whether gradients are enabled once Dynamo's graph has run."""
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(switches[-1].args[0]) if switches else initial


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


@contextlib.contextmanager
def without_gradient_hooks(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    registries = [(hooks, dict(hooks)) for tensor in tensors if (hooks := tensor._backward_hooks)]
    try:
        for hooks, _ in registries:
            hooks.clear()
        yield
    finally:
        for hooks, entries in registries:
            hooks.update(entries)


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def without_torch_compile(model: Any) -> Any:
    """What was given to `torch.compile`, if `model` is its result."""
    while True:
        if isinstance(model, nn.Module):
            inner = model._modules.get("_orig_mod") if type(model).__name__ == "OptimizedModule" else None
        else:
            # `functools.wraps` copies these attributes to a decorator, which must stay.
            inner = getattr(model, "_torchdynamo_orig_callable", None)
            is_wrapper = getattr(getattr(model, "__code__", None), "co_name", "") == "compile_wrapper"
            if inner is not None and is_wrapper and hasattr(model, "__self__"):
                inner = inner.__get__(model.__self__)
            inner = inner if is_wrapper else None
        if inner is None:
            return model
        model = inner


def replacing_composite(op: Any, replacement: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """While tracing, let `replacement` stand for a composite op: after autocast, before it is taken apart."""
    return _using_python_kernels(op, op.py_kernels | {_COMPOSITE: replacement})


def without_python_composite(op: Any) -> contextlib.AbstractContextManager[None]:
    """While tracing, let `op` dispatch as it does in eager, where no version written in Python takes it apart."""
    dropped = (_COMPOSITE, torch._C.DispatchKey.Autograd)
    return _using_python_kernels(op, {key: kernel for key, kernel in op.py_kernels.items() if key not in dropped})


@contextlib.contextmanager
def _using_python_kernels(op: Any, kernels: dict[Any, Any]) -> Iterator[None]:
    def install(table: dict[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(table)
        op._dispatch_cache.clear()

    before = dict(op.py_kernels)
    try:
        install(kernels)
        yield
    finally:
        install(before)


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch's own way to take `op` apart, whatever replaces it."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def current_stream_id(device_index: int) -> int:
    """Many times quicker than `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)
