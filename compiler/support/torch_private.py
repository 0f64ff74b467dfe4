"""Private torch APIs that are quick to import. Dynamo's and AOTAutograd's are in `capture.tracing_private`."""

from __future__ import annotations

import contextlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import _C, nn
from torch._decomp import get_decompositions
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.overrides import _get_current_function_mode_stack as _function_mode_stack
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "get_decompositions", "pytree"]

any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
fp32_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
"""Takes a backend and an op. Unlike `allow_tf32`, it works whichever API set the flag."""

call_module = nn.Module._call_impl
"""`Module.__call__` without the detour that `Module.compile()` installs."""

fused_multi_head_attention = torch._native_multi_head_attention
fused_encoder_layer = torch._transformer_encoder_layer_fwd

fused_dropout = torch._fused_dropout

MODULE_STORES = ("_parameters", "_buffers", "_modules")
"""Where a module keeps its tensors and children."""

dict_version: Callable[[Any], int] = torch._C._dynamo.guards.dict_version
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
"""Autograd makes some gradients of zeros without any memory."""

copy_each, multiply_each, zero_each = torch._foreach_copy_, torch._foreach_mul, torch._foreach_zero_

backward_retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_dispatch_modes = torch._C._len_torch_dispatch_stack
_innermost_transform = torch._C._functorch.peek_interpreter_stack
_function_modes = torch._C._len_torch_function_stack
_jit_trace = torch._C._get_tracing_state


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A view that does not keep the memory alive. It must not be used once that has been freed."""
    storage = tensor.untyped_storage()
    view = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return on_storage(tensor, view)


def on_storage(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


def abandon_graph_pool(device: torch.device, pool: Any) -> None:
    """Ends a failed CUDA graph capture's pool. Otherwise the allocator stays in capture mode and frees nothing."""
    with contextlib.suppress(RuntimeError):  # A release that tidies up by itself has nothing to end.
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def spare_dynamo_import(mode: TorchDispatchMode) -> None:
    """Unwraps a mode's `__torch_dispatch__`, whose wrapper spends a second or two importing Dynamo to disable it."""
    if "torch._dynamo" not in sys.modules:
        vars(mode)["__torch_dispatch__"] = inspect.unwrap(type(mode).__torch_dispatch__).__get__(mode)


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
        names = ["running_mean", "running_var"]  # Batch norm's schema does not mark these as written.
    return [leaf for name in names for leaf in pytree.tree_leaves(given.get(name)) if isinstance(leaf, torch.Tensor)]


def convolve_without_tf32(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`aten.convolution`, under all of cuDNN's flags but that for TF32."""
    cudnn = torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    flags = {"benchmark": cudnn.benchmark, "deterministic": is_deterministic, "cudnn_enabled": cudnn.enabled}
    return torch.ops.aten._convolution.default(*args, **kwargs, **flags, allow_tf32=False)


def library_flags() -> tuple[Any, ...]:
    """The global flags that select cuBLAS, cuDNN and SDPA kernels. A CUDA graph bakes their values in."""
    return (
        fp32_precision("cuda", "matmul"),
        fp32_precision("cuda", "conv"),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_benchmark(),
        _C._get_cudnn_deterministic(),
        _C._get_deterministic_algorithms(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
    )


def is_observed() -> bool:
    """Whether a tracer, a mode, forward-mode AD or a transform such as `vmap` expects to see each op."""
    if _dispatch_modes() or _innermost_transform() is not None or _jit_trace() or forward_ad._current_level >= 0:
        return True
    return bool(_function_modes()) and not all(isinstance(mode, DeviceContext) for mode in _function_mode_stack())


def apply_of(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less its search of every argument for `torch.func`'s wrappers. Not for an observed call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    return _C._current_graph_task_id()


def backward_has_targets() -> bool:
    """Whether the present backward pass is one of `autograd.grad`, or was given `inputs`."""
    return not torch.autograd._is_checkpoint_valid()


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """Where `register_hook` will put them. It outlives the tensor, as they do."""
    tensor.register_hook(bool).remove()
    assert tensor._backward_hooks is not None
    return tensor._backward_hooks


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        yield


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether a tensor is batched by `vmap`, or by the legacy vmap behind `is_grads_batched`."""
    return _C._functorch.is_batchedtensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor)


def default_device() -> torch.device | None:
    """As `torch.set_default_device` or `with torch.device(...)` has set it. For a call that is not observed."""
    return _function_mode_stack()[-1].device if _function_modes() else None


def hook_registries(module: nn.Module) -> list[dict[Any, Any]]:
    return [value for name, value in vars(module).items() if "_hooks" in name and isinstance(value, dict)]


def sets_grad_mode(node: torch.fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "_set_grad_enabled"


def final_grad_mode(graph: torch.fx.Graph, initial: bool) -> bool:
    """Whether gradients are enabled once Dynamo's graph has run."""
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(switches[-1].args[0]) if switches else initial


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or _module._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def forward_hook_ids(model: nn.Module) -> tuple[int, ...]:
    """Of all that a call of the model would fire."""
    registries = [_module._global_forward_hooks, _module._global_forward_pre_hooks]
    registries += [each for module in model.modules() for each in (module._forward_hooks, module._forward_pre_hooks)]
    return tuple(number for registry in registries for number in registry)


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
    """While tracing, replaces a composite op with `replacement`: after autocast, and before decomposition."""
    return _using_python_kernels(op, op.py_kernels | {_COMPOSITE: replacement})


def without_python_composite(op: Any) -> contextlib.AbstractContextManager[None]:
    """While tracing, dispatches `op` as eager does, without its Python decomposition."""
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
    """Calls torch's own decomposition of `op`, even while it is replaced."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def current_stream_id(device_index: int) -> int:
    """The raw CUDA stream handle. Many times quicker than `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)
