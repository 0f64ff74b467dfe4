"""Random ops. They draw for the padding too, so the numbers have eager's distribution but are not eager's.

Their operands are compact, since the check against eager draws by each element's coordinates.
"""

from __future__ import annotations

from typing import Any

from compiler.ir.graph import Node
from compiler.padding.dims import Padded
from compiler.padding.padder import Padder, Rule, each, tensors_of


def _settings(node: Node) -> list[Any]:
    return [value for name, value in node.args.items() if name != "size"]


def _fresh(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, _settings(node))
    return padder.same(node, args)


def _like(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, _settings(node))
    return padder.same(node, args, **{name: padder.compact(x) for name, x in tensors_of(args).items()})


def _with_parameters(padder: Padder, node: Node, args: Any) -> Padded:
    """ATen checks the parameters of a distribution, and 1 is valid for all of these."""
    padder.insist_fixed(node, _settings(node))
    return padder.same(
        node, args, **{name: padder.masked(padder.compact(x), 1) for name, x in tensors_of(args).items()}
    )


def _multinomial(padder: Padder, node: Node, args: Any) -> Padded:
    """Without replacement, ATen draws classes of weight zero once the others run out."""
    if not args.replacement and args.num_samples != 1:
        padder.insist_fixed(node, args.self.dims[-1])
    x = padder.masked(padder.masked(padder.compact(args.self), 0, [-1]), 1, range(args.self.rank - 1))
    return padder.same(node, args, [*x.dims[:-1], (args.num_samples,)], self=x)


DRAW_RULES: dict[str, Rule] = {
    **each("rand randn randint randint.low normal.float_float", _fresh),
    **each("rand_like randn_like randint_like randint_like.low_dtype native_dropout bernoulli.p", _like),
    **each("uniform normal_functional exponential cauchy log_normal geometric", _like),
    **each("bernoulli bernoulli.Tensor poisson", _with_parameters),
    **each("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", _with_parameters),
    **each("multinomial", _multinomial),
}
