"""Ops that torch takes apart while tracing, because their parts have lowerings and fuse well.

Most use torch's own decomposition. Those written here replace one that differs from eager at NaN, an infinity, a signed
zero or a bound.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.capture.tracing_private import OUT_DTYPE
from compiler.ir.attention_op import keeping_attention_whole
from compiler.lowering.ops.pointwise import FLOAT32_SIXTH
from compiler.support.torch_private import (
    call_composite,
    get_decompositions,
    replacing_composite,
    without_python_composite,
)

aten = torch.ops.aten
Decomposition = Callable[..., Any]

_NO_REDUCTION, _MEAN = 0, 1
_OPS = """
    _fused_rms_norm _unsafe_index addmv addr aminmax baddbmm celu channel_shuffle count_nonzero deg2rad diag_embed dot
    eye glu hardshrink heaviside huber_loss isneginf isposinf linspace log_sigmoid_forward logaddexp logit logsumexp
    mse_loss mv nan_to_num nansum nll_loss_forward norm pixel_shuffle pixel_unshuffle rad2deg rot90 sgn sinc
    smooth_l1_loss stack std_mean xlogy
"""
_BACKWARD_OPS = """
    _fused_rms_norm _prelu_kernel elu glu hardswish huber_loss leaky_relu log_sigmoid mish mse_loss native_dropout
    native_group_norm select sigmoid silu slice softplus tanh
"""
_RESIZING = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
"""


@functools.cache
def decompositions() -> dict[Any, Decomposition]:
    table = dict(get_decompositions([getattr(aten, name) for name in _OPS.split()]))
    return table | {
        aten._weight_norm_interface.default: _weight_norm,
        aten.addmv.default: _unless(_skips_product, table[aten.addmv.default]),
        aten.baddbmm.default: _unless(_skips_product, table[aten.baddbmm.default]),
        aten.frac.default: lambda x: x - x.trunc(),
        aten.linspace.default: _unless(_has_no_finite_step, table[aten.linspace.default]),
        aten.native_dropout.default: _dropout_of_all,
        aten.softshrink.default: _softshrink,
        OUT_DTYPE: _out_dtype,
    }


@functools.cache
def training_decompositions() -> dict[Any, Decomposition]:
    names = [
        *(f"{name}_backward" for name in _BACKWARD_OPS.split()),
        "_softmax_backward_data",
        "_log_softmax_backward_data",
    ]
    return {
        **decompositions(),
        **get_decompositions([getattr(aten, name) for name in names]),
        aten._efficientzerotensor.default: aten.zeros.default,  # The gradient of `sgn`, which has no memory to read.
        aten.hardsigmoid_backward.default: _hardsigmoid_backward,
        aten.hardtanh_backward.default: _hardtanh_backward,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
        aten.softshrink_backward.default: lambda grad, x, limit: torch.where(x.abs() <= limit, 0, grad),
        aten.threshold_backward.default: _threshold_backward,
    }


def _unless(is_special: Callable[..., bool], decompose: Decomposition) -> Decomposition:
    """Leaves the op whole, and so to ATen, for the arguments that `is_special` picks."""
    return lambda *args, **kwargs: NotImplemented if is_special(*args, **kwargs) else decompose(*args, **kwargs)


def _skips_product(*tensors: Tensor, beta: float = 1, alpha: float = 1) -> bool:
    """Whether a NaN in the GEMM then shows depends on the library that eager calls."""
    return alpha == 0


def _has_no_finite_step(start: complex, end: complex, steps: int, **options: Any) -> bool:
    return not abs(end - start) <= torch.finfo(torch.float32).max


def _dropout_of_all(x: Tensor, p: float, train: bool | None) -> Any:
    """Eager's `dropout` multiplies by zero there, and draws nothing."""
    return (x * 0, torch.zeros_like(x, dtype=torch.bool)) if train and p == 1 else NotImplemented


def _out_dtype(op: Any, dtype: torch.dtype, *operands: Tensor) -> Any:
    """As torchao multiplies int8 on a GPU. There `_int_mm` refuses few rows, and float64 holds any such sum exactly."""
    if op is not aten.mm.default or dtype != torch.int32 or any(each.dtype != torch.int8 for each in operands):
        return NotImplemented
    (rows, depth), columns = operands[0].shape, operands[1].shape[1]
    if rows > 16 and depth % 8 == columns % 8 == 0:
        return aten._int_mm(*operands)
    return aten.mm(*(each.double() for each in operands)).to(dtype)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """The norm of 16-bit weights is a float32: it may overflow float16, and the backward op expects that type."""
    wide, others = _widened(direction), [other for other in range(direction.dim()) if other != dim]
    norm = torch.linalg.vector_norm(wide, 2, others, keepdim=True) if others else wide.abs()
    return (wide * (length / norm)).to(direction.dtype), norm


def _softshrink(x: Tensor, limit: float = 0.5) -> Tensor:
    bound = x.new_full((), limit)  # Eager rounds it to the tensor's type.
    return torch.where(x.abs() <= bound, 0, x - x.sign() * bound)


def _hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where((x > -3) & (x < 3), grad * FLOAT32_SIXTH, 0)


def _hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    wide = _widened(x)  # Eager does not round the bounds to 16 bits.
    return torch.where((wide <= low) | (wide >= high), 0, grad)


def _threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    """Eager rounds the threshold to 16 bits on a GPU only. ReLU's, which is 0, needs no rounding."""
    return torch.where((x if x.is_cuda or threshold == 0 else _widened(x)) <= threshold, 0, grad)


def _smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    gap = _widened(x) - _widened(target)
    scaled = _widened(grad) / gap.numel() if reduction == _MEAN else _widened(grad)
    return (scaled * torch.where(gap.abs() > beta, gap.sign(), gap / beta)).to(x.dtype)


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Tensor:
    """Other classes and ignored rows get 0 by selection: a product with 0 would spread a NaN or an infinity to them."""
    target, grad = target.long().reshape(*x.shape[:-1], 1), _widened(grad)
    counts = target != ignored
    if reduction == _NO_REDUCTION:
        grad = grad.reshape(target.shape)
    elif reduction == _MEAN:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight[torch.where(counts, target, 0)]
    is_target = torch.arange(x.shape[-1], device=x.device) == target
    return torch.where(is_target & counts, -grad, 0).to(x.dtype)


def _one_hot(indices: Tensor, num_classes: int = -1) -> Tensor:
    """Looking each index up checks its range, which torch's traced version does on some releases only."""
    if num_classes < 1 or indices.dtype != torch.int64:
        return call_composite(aten.one_hot.default, indices, num_classes)
    classes = torch.arange(num_classes, device=indices.device)
    return (torch.embedding(classes[:, None], indices) == classes).long()


def _resize(op: Any, x: Tensor, size: Sequence[int] | None, *options: Any) -> Tensor:
    """What the `vec` overload does in C++, which would fix the sizes that vary."""
    *flags, scales = options
    if not any(isinstance(each, torch.SymInt) for each in (*x.shape, *(size or ()))):
        return call_composite(op.vec, x, size, *options)
    size = size or [
        own * int(scale) if scale == int(scale) else torch.sym_int(own * scale)
        for own, scale in zip(x.shape[2:], scales, strict=True)
    ]
    return op.default(x, size, *flags, *(scales or ()))


@contextlib.contextmanager
def keeping_ops_whole() -> Iterator[None]:
    """Trace under this. Torch would turn resizing into lookups in tables of indices, which we compute in place."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_attention_whole())
        stack.enter_context(replacing_composite(aten.one_hot.default, _one_hot))
        stack.enter_context(without_python_composite(aten.softshrink.default))  # Its parts have another gradient.
        for op in (getattr(aten, name) for name in _RESIZING.split()):
            stack.enter_context(without_python_composite(op.default))
            stack.enter_context(without_python_composite(op.vec))
            stack.enter_context(replacing_composite(op.vec, functools.partial(_resize, op)))
        yield
