"""What the rules are written with: true sizes as tensors, masks, and lookups along a dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from compiler.ir.aten import parameters
from compiler.ir.graph import Node, TensorType, input_node
from compiler.ir.layout import resized
from compiler.ir.options import Switches
from compiler.ir.sizes import Extent, Point, Size, apply, symbols_in
from compiler.padding.dims import Dim, Padded, compact_dims
from compiler.passes.builder import Builder


class NoRule(Exception):
    """An op cannot be padded along these symbols, which therefore need a plan for each exact value."""

    def __init__(self, op: str, symbols: frozenset[int]) -> None:
        super().__init__(op)
        self.op, self.symbols = op, symbols


Rule = Callable[["Padder", Node, Any], Padded]
"""Takes a node of the symbolic graph, and its arguments as attributes, with a `Padded` for each tensor."""


class Padder:
    def __init__(self, bucket: Point, padded: frozenset[int], device: str, probes: Sequence[Point]) -> None:
        """The symbols that are not `padded` have the bucket's values in every call."""
        self.at, self.padded, self.device, self.probes = bucket, padded, device, probes
        self.build = Builder(device, Switches(), {})
        self.conditions: dict[Any, None] = {}
        """The static graph is right for the sizes that satisfy these."""
        self.numbers: dict[torch.dtype, dict[Size, int]] = {torch.int64: {}, torch.float64: {}}
        """What each call must supply, with its place in one of `inputs`."""
        self.inputs = {dtype: input_node(TensorType((0,), (1,), dtype, device)) for dtype in self.numbers}
        self.masked_early: dict[Node, Node] = {}
        """Nodes of the symbolic graph that have zeros in all their padding, each with what it has become."""
        self._stand_ins: dict[tuple[Node, tuple[Dim, ...]], Padded] = {}

    def varies(self, value: Any) -> bool:
        """Whether a number, a `Dim` or a list of those differs between the calls that the bucket serves."""
        return not self.padded.isdisjoint(symbols_in(value))

    def is_padded(self, dim: Dim) -> bool:
        return any(self.varies(factor) and self.at(factor) > 1 for factor in dim)

    def padded_axes(self, x: Padded, axes: Iterable[int] | None = None) -> list[int]:
        axes = range(x.rank) if axes is None or not x.rank else axes
        return [axis % x.rank for axis in axes if self.is_padded(x.dims[axis])]

    def require(self, op: str, *sizes: Any) -> None:
        """Adds a comparison to the conditions."""
        if self.varies(sizes) and not (op in ("eq", "le", "ge") and sizes[0] == sizes[1]):
            self.conditions[apply(op, *sizes)] = None

    def assume_equal(self, pairs: Sequence[tuple[Any, Any]]) -> bool:
        """Whether each pair is equal at the bucket, and not by chance. If so, that becomes a condition."""
        if any(point(one) != point(other) for point in (self.at, *self.probes) for one, other in pairs):
            return False
        for pair in pairs:
            self.require("eq", *pair)
        return True

    def refuse(self, node: Node, *sizes: Any) -> NoRule:
        return NoRule(node.op, symbols_in(sizes) & self.padded)

    def insist_fixed(self, node: Node, *sizes: Any) -> None:
        """Refuses the symbols of any of these that vary."""
        if self.varies(sizes):
            raise self.refuse(node, sizes)

    def same(self, node: Node, args: Any, dims: Sequence[Any] | None = None, /, **changes: Any) -> Padded:
        """The op itself, at the bucket's sizes. Unless `dims` says otherwise, its result is compact."""
        given = {name: self._static(value) for name, value in (vars(args) | changes).items()}
        made = self.build.add(Node(node.op, given, self.at(node.result), node.origin))
        return Padded(made, compact_dims(node.result) if dims is None else dims)

    def make(self, op: str, like: TensorType, dims: Sequence[Dim], /, *args: Any, **keywords: Any) -> Padded:
        """Another ATen op, whose result has the type `like` at the bucket's sizes."""
        given = dict(zip((each.name for each in parameters(op)), args, strict=False)) | keywords
        given = {each.name: self._static(given.get(each.name, each.default_value)) for each in parameters(op)}
        return Padded(self.build.add(Node(op, given, self.at(like), self.build.origin)), dims)

    def results(self, whole: Padded) -> list[Padded]:
        """Of an op that has several."""
        types = whole.node.result
        assert isinstance(types, tuple)
        picks = (
            Node("getitem", {"source": whole.node, "index": index}, each, self.build.origin)
            for index, each in enumerate(types)
        )
        return [Padded(self.build.add(pick), dims) for pick, dims in zip(picks, whole.dims, strict=True)]

    def number(self, size: Any, dtype: torch.dtype = torch.int64, device: str | None = None) -> Node:
        """A call's own value of it, as a tensor with no dimensions."""
        build, device = self.build, device or self.device
        if not self.varies(size):
            return build.full(TensorType((), (), dtype, device), self.at(size))
        kind = torch.float64 if type(self.at(size)) is float else torch.int64
        place = self.numbers[kind].setdefault(size, len(self.numbers[kind]))
        found = build.cast(build.make("aten.select.int", (), kind, self.inputs[kind], 0, place), dtype)
        return build.moved(found, device)

    def compute(self, name: str, left: Node, right: Any, **options: Any) -> Node:
        """A binary ATen op that broadcasts, on a tensor and a tensor or a number, which may vary."""
        is_test = name in ("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or")
        if name in ("add", "sub", "mul", "div") and not isinstance(right, Node) and not self.varies(right):
            return self.build.binary(name, left, self.at(right), **options)
        if not isinstance(right, Node):
            right = self.number(right, left.dtype, left.type.device)
        plain = ("minimum", "maximum", "floor_divide", "logical_and", "logical_or")
        op = f"aten.{name}.{'default' if name in plain else 'Tensor'}"
        shape = numpy.broadcast_shapes(left.shape, right.shape)
        return self.build.make(op, shape, torch.bool if is_test else left.dtype, left, right, **options)

    def where(self, condition: Node, one: Node, other: Any) -> Node:
        if not isinstance(other, Node):
            other = self.number(other, one.dtype, one.type.device)
        shape = numpy.broadcast_shapes(condition.shape, one.shape, other.shape)
        return self.build.make("aten.where.self", shape, one.dtype, condition, one, other)

    def within(self, index: Node, size: Extent) -> Node:
        """Whether each index lies in `range(size)`."""
        return self.compute("logical_and", self.compute("ge", index, 0), self.compute("lt", index, size))

    def along(self, vector: Node, axis: int, rank: int) -> Node:
        """In the shape in which it broadcasts along that axis."""
        return self.build.reshape(vector, resized([1] * rank, axis, vector.shape[0]))

    def is_true(self, dim: Dim, device: str) -> Node:
        """A vector that tells a padded dimension's true elements from its padding."""
        sizes, inside = self.at(dim), None
        for axis, factor in enumerate(dim):
            if self.is_padded((factor,)):
                test = self.along(self.compute("lt", self.build.arange(sizes[axis], device), factor), axis, len(dim))
                inside = self.compute("logical_and", inside, test) if inside else test
        assert inside is not None
        return self.build.reshape(self.build.expand(inside, sizes), [math.prod(sizes)])

    def masked(self, x: Padded, fill: Any, axes: Iterable[int] | None = None) -> Padded:
        """With `fill` in the padding along these axes, or along all."""
        inside = None
        for axis in self.padded_axes(x, axes):
            test = self.along(self.is_true(x.dims[axis], x.node.type.device), axis, x.rank)
            inside = self.compute("logical_and", inside, test) if inside else test
        return replace(x, node=self._filled(x.node, inside, fill)) if inside else x

    def cleared(self, x: Padded) -> Padded:
        """Compact, with zeros in all its padding."""
        return self.masked(self.compact(x), 0)

    def masked_for_all(self, x: Padded, axes: Iterable[int]) -> Padded:
        """With zeros. Later ops read the result in place of `x`, so that a kernel need not store both."""
        self._stand_ins[x.node, tuple(x.dims)] = masked = self.masked(x, 0, axes)
        return masked

    def latest(self, x: Padded) -> Padded:
        """What stands in for it by now."""
        return self._stand_ins.get((x.node, tuple(x.dims)), x) if x.node.is_tensor else x

    def take(self, x: Padded, axis: int, index: Node, size: Extent) -> Padded:
        """A compact dimension of the true `size`, looked up by a vector of positions, which are clamped into range."""
        build, source = self.build, x.node
        axis %= x.rank
        index = build.make("aten.clamp.default", index.shape, index.dtype, index, 0, source.shape[axis] - 1)
        shape, dims = resized(source.shape, axis, index.shape[0]), list(x.dims)
        dims[axis] = (size,)
        return Padded(build.make("aten.index_select.default", shape, source.dtype, source, axis, index), dims)

    def extended(self, x: Padded, axes: Iterable[int] | None = None) -> Padded:
        """Compact along these axes, or along all, with the last true element repeated in the padding."""
        for axis in self.padded_axes(x, axes):
            size = size_of(dim := x.dims[axis])
            index = self.compute("minimum", self.build.arange(x.node.shape[axis], x.node.type.device), size - 1)
            x = self.take(x, axis, self.position_in(dim, index), size)
        return x

    def position_in(self, dim: Dim, index: Node) -> Node:
        """Where the true elements with these numbers lie."""
        place, stride = None, 1
        for factor in reversed(dim[1:]):
            rest = self.compute("floor_divide", index, factor)
            term = self.compute("mul", self.compute("sub", index, self.compute("mul", rest, factor)), stride)
            place, index, stride = self.compute("add", place, term) if place else term, rest, stride * self.at(factor)
        return self.compute("add", place, self.compute("mul", index, stride)) if place else index

    def compact(self, x: Padded, axes: Iterable[int] | None = None) -> Padded:
        """With the true elements first, along these axes or along all."""
        for axis in self.padded_axes(x, axes):
            if len(dim := x.dims[axis]) > 1:
                index = self.position_in(dim, self.build.arange(x.node.shape[axis], x.node.type.device))
                x = self.take(x, axis, index, size_of(dim))
        return x

    def aligned(self, operands: Sequence[Padded], axes: Sequence[int]) -> tuple[list[Padded], Dim]:
        """Each operand's axis has one true size. Gives the operands with their true elements in the same places."""
        first, *others = (x.dims[axis] for x, axis in zip(operands, axes, strict=True))
        if all(self._agree(first, other) for other in others):
            return list(operands), next((dim for dim in (first, *others) if self.is_padded(dim)), first)
        return [self.compact(x, [axis]) for x, axis in zip(operands, axes, strict=True)], (size_of(first),)

    def broadcast(
        self, operands: Sequence[Padded], shape: Sequence[Extent], skip: int = 0
    ) -> tuple[list[Padded], list[Dim]]:
        """Aligns operands that broadcast to `shape` in all but its last `skip` axes, and gives the result's dims."""
        operands, dims = list(operands), list[Dim]((size,) for size in shape)
        for axis in range(-len(shape), -skip):
            full = [place for place, x in enumerate(operands) if x.rank >= -axis and x.node.shape[axis] > 1]
            if any(len(operands[place].dims[axis]) > 1 for place in full):
                found, dims[axis] = self.aligned([operands[place] for place in full], [axis] * len(full))
                for place, x in zip(full, found, strict=True):
                    operands[place] = x
        return operands, dims

    def joined(self, factors: Iterable[Extent]) -> Dim:
        """The dimension that these make up, in as few factors as can be."""
        dim: list[Extent] = []
        for factor in factors:
            if not self.is_padded((factor,)):
                dim[-1:] = [(dim[-1] if dim else 1) * self.at(factor)]
            else:
                dim[-1:] = [factor] if dim in ([], [1]) else [dim[-1], factor]
        return tuple(dim) or (1,)

    def _filled(self, node: Node, inside: Node, fill: Any) -> Node:
        if node.op == "aten.cat.default" and inside.shape[node.args["dim"]] == 1:
            # The pieces' own kernels can then still write them in place.
            pieces = [self._filled(self.build.cast(piece, node.dtype), inside, fill) for piece in node.operands]
            return self.build.cat(pieces, node.args["dim"])
        if node.op == "aten.where.self" and node.source is inside:
            unmasked = node.args["self"]
            node = unmasked if (unmasked.shape, unmasked.dtype) == (node.shape, node.dtype) else node
        return self.where(inside, node, fill)

    def _agree(self, one: Dim, other: Dim) -> bool:
        if len(one) == len(other) == 1:
            return True
        return len(one) == len(other) and self.assume_equal(list(zip(one, other, strict=True)))

    def _static(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._static, value))
        return value.node if isinstance(value, Padded) else self.at(value)


def size_of(dim: Dim) -> Extent:
    return math.prod(dim[1:], start=dim[0])  # type: ignore[type-var]


def tensors_of(args: Any) -> dict[str, Padded]:
    return {name: value for name, value in vars(args).items() if isinstance(value, Padded)}


def changed(args: Any, changes: Mapping[str, Any]) -> Any:
    return SimpleNamespace(**vars(args) | dict(changes))


def each(names: str, rule: Rule) -> dict[str, Rule]:
    return {f"aten.{name if '.' in name else name + '.default'}": rule for name in names.split()}
