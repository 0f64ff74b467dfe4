"""Ops with no rule of their own, which treat some dimensions as a batch. Only those can be padded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from compiler.ir.graph import Node
from compiler.padding.dims import Padded
from compiler.padding.padder import Padder, Rule, each, tensors_of

Mixed = Callable[[Any, Padded], Iterable[int]]
"""From an op's arguments and one of its operands, the axes along which it mixes that operand's values."""


def _batched(mixed: Mixed, checks_values: bool = False) -> Rule:
    """An op that `checks_values` may raise at NaN, or never converge. It gets true values in the padding."""

    def rule(padder: Padder, node: Node, args: Any) -> Padded:
        named = tensors_of(args)
        sizes = [x.dims[axis] for x in named.values() if x.rank for axis in mixed(args, x)]
        padder.insist_fixed(node, sizes, list(node.args.values()))
        prepare = padder.extended if checks_values else padder.compact
        return padder.same(node, args, **{name: prepare(x) for name, x in named.items()})

    return rule


def _last(count: int) -> Mixed:
    return lambda args, x: range(-min(count, x.rank), 0)


def _named(args: Any, x: Padded) -> Iterable[int]:
    return [args.dim] if isinstance(args.dim, int) else args.dim


def _all_but_first(args: Any, x: Padded) -> Iterable[int]:
    return range(1, x.rank)


_FACTORIZATIONS = """
    linalg_cholesky_ex linalg_inv_ex _linalg_det _linalg_slogdet _linalg_solve_ex linalg_solve_triangular _linalg_svd
    _linalg_eigh linalg_qr linalg_lu_factor_ex linalg_matrix_exp cholesky_solve cholesky_inverse
"""

BATCHED_RULES: dict[str, Rule] = {
    # A transform of real rows may do two at once, and so spread a NaN.
    **each("_fft_r2c _fft_c2r _fft_c2c", _batched(_named, checks_values=True)),
    **each("median.dim nanmedian.dim kthvalue mode linalg_cross", _batched(_named)),
    **each(_FACTORIZATIONS, _batched(_last(2), checks_values=True)),
    **each("_linalg_check_errors", _batched(_last(0), checks_values=True)),
    **each("_cdist_forward _euclidean_dist _thnn_fused_lstm_cell _thnn_fused_gru_cell", _batched(_last(1))),
    **each("col2im", _batched(_last(2))),
    **each("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", _batched(_all_but_first)),
    **each("max_unpool2d max_unpool3d", _batched(_all_but_first, checks_values=True)),
}
