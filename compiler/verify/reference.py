"""Running torch code in higher precision, to have something to measure errors against."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from compiler.ir.attention_op import attention
from compiler.lowering.ops.gradients import ATTENTION_BACKWARDS, AttentionBackward
from compiler.support.autocast import NO_AUTOCAST, autocasting
from compiler.support.memory import release_cached_memory
from compiler.support.torch_private import (
    TorchDispatchMode,
    is_higher_order,
    pytree,
    schema_of,
    spare_dynamo_import,
    written_by,
)
from compiler.verify.pieces import (
    attend_in_pieces,
    attention_gradients,
    convolve_in_pieces,
    has_large_weight,
    multiply_in_pieces,
)

_SCALE_BLOCK = 128
_LARGE_BYTES, _MOST_CACHED_BYTES, _HUGE_BYTES = 32 << 20, 256 << 20, 512 << 20


class Upcasting(TorchDispatchMode):
    """Computes the reference: widens one op's operands at a time, so that no model is copied whole."""

    supports_higher_order_operators = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        spare_dynamo_import(self)
        self.dtype = dtype
        self._eager_dtype = dtype
        """The dtype most lately widened: the best guess at the one that eager is computing in."""
        self._unfreeable = 0.0
        """Reserved bytes that no tensor uses but that stay, such as the pools of CUDA graphs."""
        self.in_backward = False
        """Autograd insists that a gradient has its tensor's dtype, so its conversions must stay as they are."""
        self.is_suspended = False
        self._exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> Upcasting:
        stack = contextlib.ExitStack()
        stack.enter_context(_WideningComposites(self))
        # Autocast would keep the widened copy of every weight.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        self._exits.append(stack)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._exits.pop().close()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # Its ops on its parts come here next.
        if self.is_suspended or is_higher_order(func) or (self.in_backward and _follows_forward(func)):
            return func(*args, **kwargs)
        if func is attention:
            query, key, value, mask, is_causal, scale = pytree.tree_map(self.widen, args)
            return attend_in_pieces(query, key, value, mask, is_causal=is_causal, scale=scale)
        if str(func) in ATTENTION_BACKWARDS:  # Only a kernel's check gets here, so it has no dropout.
            given = dict(zip((each.name for each in schema_of(func).arguments), args, strict=False)) | kwargs
            return (*attention_gradients(AttentionBackward.of(given), self.widen), None)[: len(schema_of(func).returns)]
        if func is torch.ops.aten.convolution.default and args[0].is_cuda:
            return convolve_in_pieces(*pytree.tree_map(self.widen, args))
        if func is torch.ops.aten._scaled_mm.default and all(scale.dtype == torch.float32 for scale in args[2:4]):
            return _scaled_product(self.dtype, *args[:5])
        if has_large_weight(func, args):
            return multiply_in_pieces(func, args, kwargs, self.widen)
        if func is torch.ops.aten.embedding.default:  # Only the rows that are read.
            return self.widen(func(*args, **kwargs))
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)  # A view must alias its base.
        if func is torch.ops.aten.full.default and type(args[1]) is float and kwargs.get("dtype") is None:
            kwargs = kwargs | {"dtype": torch.get_default_dtype()}  # It may be `finfo(x.dtype).min` of a wide tensor.
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__
        new_args, new_kwargs = pytree.tree_map(self.narrow if is_random else self.widen, (args, kwargs))
        if any(argument.name == "half_to_float" for argument in schema_of(func).arguments):
            new_args = (*new_args[:2], False)
        if new_args and type(new_args[0]) is torch.Tensor and _nbytes(new_args[0]) >= _HUGE_BYTES:
            self._limit_cached_memory(new_args[0])  # Its result may just miss the size of a block that is cached.
        try:
            result = func(*new_args, **new_kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # The op has no kernel this wide, as many custom ones have not.
            new_args, new_kwargs = pytree.tree_map(self.narrow, (args, kwargs))
            result = func(*new_args, **new_kwargs)
        self._limit_cached_memory(result)
        written = zip(written_by(func, args, kwargs), written_by(func, new_args, new_kwargs), strict=True)
        originals = {id(copy): _copy_back(original, copy) for original, copy in written if original is not copy}
        return pytree.tree_map(lambda value: originals.get(id(value), value), result) if originals else result

    def _limit_cached_memory(self, result: Any) -> None:
        """Wide tensors of ever new sizes fit no cached block, and would leave gigabytes reserved."""
        is_large = type(result) is torch.Tensor and result.is_cuda and _nbytes(result) >= _LARGE_BYTES
        if is_large and _unused_bytes(result.device) > self._unfreeable + _MOST_CACHED_BYTES:
            release_cached_memory(result.device)
            self._unfreeable = min(self._unfreeable or math.inf, _unused_bytes(result.device))

    def widen(self, value: Any) -> Any:
        """Not float8: rounding to that is a step of the model's own."""
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if isinstance(dtype, torch.dtype) and dtype.is_floating_point and 1 < dtype.itemsize < self.dtype.itemsize:
            self._eager_dtype = dtype
            return _converted(value, self.dtype) if isinstance(value, torch.Tensor) else self.dtype
        return value

    def narrow(self, value: Any) -> Any:
        """Back to eager's dtype, on which random draws depend."""
        if isinstance(value, torch.Tensor):
            return value.to(self._eager_dtype) if value.dtype == self.dtype else value
        return self._eager_dtype if value is self.dtype else value


class _WideningComposites(TorchFunctionMode):
    """Some functions compare their operands' dtypes, or choose a backend by them, before any ATen op runs."""

    def __init__(self, upcasting: Upcasting) -> None:
        super().__init__()
        self._upcasting = upcasting

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_attention = func is functional.scaled_dot_product_attention
        if is_attention and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return self._as_in_eager(func, args, kwargs)
        if not is_attention:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
        args, kwargs = pytree.tree_map(self._upcasting.widen, (args, kwargs))
        with autocasting(NO_AUTOCAST):
            return (attend_in_pieces if is_attention else func)(*args, **kwargs)

    def _as_in_eager(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each backend of attention draws its own dropout masks, and the dtype chooses the backend."""
        self._upcasting.is_suspended = True
        try:
            args, kwargs = pytree.tree_map(self._upcasting.narrow, (args, kwargs))
            return func(*args, **kwargs)
        finally:
            self._upcasting.is_suspended = False


def _scaled_product(dtype: torch.dtype, *operands: Any) -> torch.Tensor:
    """Scales are for the whole, for each row or for each block."""

    def scaled(matrix: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        scale = torch.atleast_2d(scale)
        for dim in (dim for dim in (0, 1) if 1 < scale.shape[dim] < matrix.shape[dim]):
            scale = scale.repeat_interleave(_SCALE_BLOCK, dim).narrow(dim, 0, matrix.shape[dim])
        return matrix.to(dtype) * scale

    left, right, left_scale, right_scale, *bias = operands
    product = scaled(left, left_scale) @ scaled(right, right_scale)
    return product + bias[0] if bias and bias[0] is not None else product


def _converted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A broadcast stays one."""
    if tensor.layout != torch.strided or tensor.is_nested or 0 not in tensor.stride() or not tensor.numel():
        return tensor.to(dtype)
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].to(dtype).expand(tensor.shape)


def _follows_forward(op: Any) -> bool:
    """Whether an op of a backward pass must keep the dtypes that the forward pass used."""
    is_recomputing = torch.is_grad_enabled()  # As a checkpoint does.
    return not is_recomputing and (op is torch.ops.aten._to_copy.default or "attention" in op.__name__)


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _unused_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _copy_back(original: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    if original.shape != copy.shape:  # An `out=` argument is resized by its op.
        original.resize_(copy.shape)
    return original.copy_(copy)
