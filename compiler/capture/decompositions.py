"""Ops that torch takes apart while tracing, because their parts have lowerings and fuse well."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from compiler.torch_private import get_decompositions

_OPS = """
    _fused_rms_norm _weight_norm_interface _unsafe_index addr aminmax baddbmm celu channel_shuffle copysign
    count_nonzero deg2rad diag_embed dot eye frac glu hardshrink heaviside huber_loss isneginf isposinf linspace
    log_sigmoid_forward logaddexp logit logsumexp mse_loss mv nan_to_num norm
    pixel_shuffle pixel_unshuffle rad2deg rot90 sgn sinc smooth_l1_loss softshrink stack std_mean xlogy
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in _OPS.split()]))
