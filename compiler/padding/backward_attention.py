"""Attention with gradients or dropout. The library gets zeros for all padding, and a mask that hides its keys."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from compiler.ir.graph import Node, TensorType
from compiler.ir.layout import dense_strides, densified
from compiler.padding.dims import Padded, compact_dims, parts
from compiler.padding.padder import Padder, Rule
from compiler.padding.products import hiding_padding
from compiler.passes.masks import hidden_by

FORWARD, BACKWARD = "nbtune.attention_forward.default", "nbtune.attention_backward.default"
OPERANDS = ("query", "key", "value", "mask")


def _cleared(padder: Padder, x: Padded, like: TensorType) -> Padded:
    """In eager's order of dimensions, which the backend is chosen by and its results follow."""
    like = padder.at(like)
    like = replace(like, strides=densified(like.shape, like.strides))
    x = padder.cleared(x)
    return padder.make("aten.alias.default", like, x.dims, x)


def _operands(padder: Padder, node: Node, args: Any) -> dict[str, Any]:
    padder.insist_fixed(node, args.dropout_p, args.scale, args.query.dims[-1])
    found: dict[str, Any] = {name: _cleared(padder, getattr(args, name), node.args[name].type) for name in OPERANDS[:3]}
    query, key, mask, is_causal = found["query"], found["key"], args.mask and padder.compact(args.mask), args.is_causal
    lengths = query.dims[-2][0], key.dims[-2][0]
    if mask and not is_causal and (hidden := hidden_by(mask.node, *padder.at(lengths))):
        mask, is_causal = None, hidden == "future"
    if mask:  # A row of the padding sees every key: one that saw none might give NaN.
        mask = padder.masked(mask, True if mask.node.dtype == torch.bool else 0)
    # In causal order, a true query sees no key that lies past the true queries.
    if padder.is_padded(key.dims[-2]) and not (is_causal and padder.assume_equal([lengths])):
        mask, is_causal = Padded(hiding_padding(padder, query, key, mask, is_causal), []), False
    if mask:
        like = replace(mask.node.type, strides=dense_strides(mask.node.shape))
        mask = padder.make("aten.clone.default", like, [], mask, memory_format=torch.contiguous_format)
    return found | {"mask": mask, "is_causal": is_causal}


def _forward(padder: Padder, node: Node, args: Any) -> Padded:
    return padder.same(node, args, **_operands(padder, node, args))


def _backward(padder: Padder, node: Node, args: Any) -> Padded:
    """The padding's own gradient is zero, so it adds nothing to those of true keys and values."""
    build, operands = padder.build, _operands(padder, node, args)
    gradient = _cleared(padder, args.gradient, node.args["result"].type)
    whole = padder.same(node, args, gradient=gradient, **operands).node
    names = [name for name, is_wanted in zip(OPERANDS, args.wanted, strict=True) if is_wanted]
    gradients = []
    for index, name in enumerate(names):
        found = build.add(Node("getitem", {"source": whole, "index": index}, operands[name].node.type, node.origin))
        shape = padder.at(node.args[name].shape)
        if found.shape != shape:  # The mask was broadcast against the keys.
            ones = [1] * (len(found.shape) - len(shape))
            axes = [axis for axis, size in enumerate([*ones, *shape]) if size != found.shape[axis]]
            found = build.reshape(build.reduce("aten.sum.dim_IntList", found, axes) if axes else found, shape)
        gradients.append(Padded(found, compact_dims(node.args[name].type)))
    return parts(gradients)


ATTENTION_RULES: dict[str, Rule] = {FORWARD: _forward, BACKWARD: _backward}
