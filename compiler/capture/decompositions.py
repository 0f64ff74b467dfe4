"""Ops that torch takes apart while tracing, because their parts have lowerings and fuse well."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compiler.capture.attention_op import keeping_attention_whole
from compiler.torch_private import call_composite, get_decompositions, replacing_composite, without_python_composite

_OPS = """
    _fused_rms_norm _weight_norm_interface _unsafe_index addmv addr aminmax baddbmm celu channel_shuffle count_nonzero
    deg2rad diag_embed dot eye frac glu hardshrink heaviside huber_loss isneginf isposinf linspace log_sigmoid_forward
    logaddexp logit logsumexp mse_loss mv nan_to_num nansum nll_loss_forward norm pixel_shuffle pixel_unshuffle rad2deg
    rot90 sgn sinc smooth_l1_loss softshrink stack std_mean xlogy
"""
_BACKWARD_OPS = """
    _fused_rms_norm _prelu_kernel elu gelu glu hardsigmoid hardswish hardtanh huber_loss leaky_relu
    log_sigmoid mish mse_loss native_dropout native_group_norm nll_loss select sigmoid silu slice smooth_l1_loss
    softplus tanh threshold
"""
_RESIZING = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in _OPS.split()]))


@functools.cache
def training_decompositions() -> dict[Any, Callable[..., Any]]:
    names = [
        *(f"{name}_backward" for name in _BACKWARD_OPS.split()),
        "_softmax_backward_data",
        "_log_softmax_backward_data",
    ]
    return decompositions() | get_decompositions([getattr(torch.ops.aten, name) for name in names])


def _one_hot(indices: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Looking each index up checks its range, which torch's traced version does on some releases only."""
    if num_classes < 1 or indices.dtype != torch.int64:
        return call_composite(torch.ops.aten.one_hot.default, indices, num_classes)
    classes = torch.arange(num_classes, device=indices.device)
    return (torch.embedding(classes[:, None], indices) == classes).long()


@contextlib.contextmanager
def keeping_ops_whole() -> Iterator[None]:
    """Trace under this. Torch would turn resizing into lookups in tables of indices, which we compute in place."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_attention_whole())
        stack.enter_context(replacing_composite(torch.ops.aten.one_hot.default, _one_hot))
        for name in _RESIZING.split():
            for overload in ("vec", "default"):
                stack.enter_context(without_python_composite(getattr(getattr(torch.ops.aten, name), overload)))
        yield
