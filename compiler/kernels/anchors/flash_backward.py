"""Flash attention's backward pass. One kernel walks the queries for a block of keys, and one the keys for a block of
queries, so that no gradient needs atomics. Each skips the tiles at both ends of its walk that have no weight."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from compiler.ir.attention_op import MASK_TILE
from compiler.ir.graph import Node
from compiler.ir.layout import ceil_div, dense_strides, next_power_of_two
from compiler.kernels.anchors.variant import Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource, Parameter
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering.index import ZERO, Index, Position, along, broadcast, unflatten, weighted_sum
from compiler.lowering.memory import load, store
from compiler.lowering.ops.gradients import AttentionBackward
from compiler.lowering.value import TRITON_TYPES, Axis, variable, where

_UNDERFLOW = -104.0  # Below this, exp gives zero in float32.
_INFINITY = 'float("inf")'
_MOST_LIVE = 224  # float32 values in one thread's registers.


class FlashBackward(Variant):
    """A program holds `block` rows, and takes `step` of the other side's at a time."""

    name = "flash_backward"

    @cached_property
    def call(self) -> AttentionBackward:
        return AttentionBackward.of(self.spec.anchors[0].args)

    def space(self) -> Space | None:
        if not self.device.has_tensor_cores:
            return None
        rows = max(self.spec.sizes["m"], self.spec.sizes["n"])
        return {
            "block": powers_of_two(16, MASK_TILE if self.call.mask else 128, rows),
            "step": powers_of_two(16, MASK_TILE, rows),
            "warps": (2, 4, 8),
            "stages": (1, 2, 3, 4),
        }

    def objection(self, knobs: Knobs) -> str | None:
        block, step, widths = knobs["block"], knobs["step"], _padded(self.call.key) + _padded(self.call.value)
        if self._live(knobs) > _MOST_LIVE:
            return "the gradients would not fit in registers"
        tiles = block * widths + knobs["stages"] * step * (widths + block * bool(self.call.mask))
        if 2 * tiles > self.device.shared_bytes - 8192:
            return "its stages would not fit in shared memory"
        return "most threads would be idle" if step > block or (block < 16 * knobs["warps"] > 32) else None

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space = self.space()
        assert space is not None
        for block in space["block"]:
            for step in space["step"]:
                knobs = {"block": block, "step": step, "warps": max(2, block // 16), "stages": 3 if step < 64 else 2}
                yield self.memory_us * (1 + 32 / block + 16 / step) * max(1, self._live(knobs) / 160), knobs

    def write(self, knobs: Knobs) -> list[KernelSource]:
        wanted = {node.args["index"] for node in self.spec.graph.outputs}
        parts = [_Kernel.rows, *[_Kernel.peaks] * bool(self.call.mask)]
        parts += [_Kernel.keys] * bool(wanted - {0}) + [_Kernel.queries] * (0 in wanted)
        return [part(_Kernel(Writer(self.spec, self.device), self.call, knobs)) for part in parts]

    def _live(self, knobs: Knobs) -> float:
        columns = _padded(self.call.key) + _padded(self.call.value) + 2 * knobs["step"]
        return knobs["block"] * columns / (32 * knobs["warps"])


def _padded(operand: Node) -> int:
    return max(16, next_power_of_two(operand.shape[3]))


class _Kernel:
    """Writes one of the kernels, which pass their results on in scratch memory.

    A tile has no weight if its mask's `peak`, plus the most that its queries' `reach` and its keys' `norms` allow of a
    score, lies far below the `floor` of its rows' logsumexp. Whatever is not finite makes that test fail.
    """

    def __init__(self, writer: Writer, call: AttentionBackward, knobs: Knobs) -> None:
        self.writer, self.call, self.block, self.step, self.knobs = writer, call, knobs["block"], knobs["step"], knobs
        (self.batch, self.heads, self.m), self.n = call.query.shape[:3], call.key.shape[2]
        self.group, self.half = self.heads // call.key.shape[1], f"tl.{TRITON_TYPES[call.query.dtype]}"
        self.tiles = ceil_div(max(self.m, self.n), MASK_TILE)
        self.shapes = {"delta": (self.batch, self.heads, self.m)}
        if mask := call.mask:
            sizes = [size if stride else 1 for size, stride in zip(mask.shape, mask.type.strides, strict=True)]
            self.shapes |= dict.fromkeys(("reach", "floor", "norms"), (self.batch, self.heads, self.tiles))
            self.shapes["peak"] = (*[1, 1, *sizes][-4:-2], ceil_div(self.m, MASK_TILE), ceil_div(self.n, MASK_TILE))  # type: ignore[assignment]
        for name, shape in self.shapes.items():
            writer.parameters[name] = Parameter(name, "scratch", math.prod(shape), torch.float32)
        writer.pdl_wait()

    def rows(self) -> KernelSource:
        """`delta` is each row's sum of its result times its gradient."""
        writer, call = self.writer, self.call
        *head, tile = self._program(self.batch, self.heads, self.tiles)
        start = f"{writer.emit(tile.value())} * {MASK_TILE}"
        m, n = (self._ragged(name, size, start) for name, size in (("m", self.m), ("n", self.n)))
        result, gradient = (self._tile(each, head, m, MASK_TILE) for each in (call.result, call.gradient))
        writer.line(f"total = tl.sum({result}.to(tl.float32) * {gradient}.to(tl.float32), 1, keep_dims=True)")
        at = writer.emit(self._offset("delta", (*head, ZERO)).value())
        writer.line(f"tl.store(delta + {at} + m, total, m < {self.m})")
        if call.mask:
            at = writer.emit(self._offset("floor", (*head, tile)).value())
            shift = f"tl.where(total * 0 == 0, {self._logsumexp(head, m)}, -{_INFINITY})"
            writer.line(f"lowest = tl.where(m < {self.m}, {shift}, {_INFINITY})")
            writer.line(f"tl.store(floor + {at}, -{_largest('-lowest')})")
            operands = ("reach", call.query, head, m, abs(call.scale)), ("norms", call.key, self._shared(head), n, 1)
            for name, operand, own, axis, factor in operands:
                writer.line(f"wide = {self._tile(operand, own, axis, MASK_TILE)}.to(tl.float32)")
                writer.line("squares = tl.sum(wide * wide, 1)")
                writer.line(f"tl.store({name} + {at}, tl.sqrt({_largest('squares')}) * {factor})")
        return self._finish(self.batch * self.heads * self.tiles, 4)

    def peaks(self) -> KernelSource:
        writer, shape = self.writer, self.shapes["peak"]
        *head, down, across = self._program(*shape)
        m = writer.block_axis("m", self.m, MASK_TILE, f"{writer.emit(down.value())} * {MASK_TILE}", COLUMN)
        n = writer.block_axis("n", self.n, MASK_TILE, f"{writer.emit(across.value())} * {MASK_TILE}", ROW)
        writer.line(f"entries = tl.where((m < {self.m}) & (n < {self.n}), {self._mask(head, m, n)}, -{_INFINITY})")
        writer.line(f"tl.store(peak + program, {_largest('entries')})")
        return self._finish(math.prod(shape), 4)

    def keys(self) -> KernelSource:
        """Its scores are transposed, so that every product has its left operand in registers."""
        writer, call, block, step = self.writer, self.call, self.block, self.step
        batch, own, number = self._program(self.batch, call.key.shape[1], blocks := ceil_div(self.n, block))
        writer.line(f"start = {writer.emit(number.value())} * {block}")
        n = writer.block_axis("n", self.n, block, "start", COLUMN)
        key, value = (self._tile(each, (batch, own), n, block) for each in (call.key, call.value))
        for name, operand in (("dk", call.key), ("dv", call.value)):
            writer.line(f"{name} = tl.zeros(({block}, {_padded(operand)}), tl.float32)")
        with writer.block(f"for member in range({self.group}):"):
            head = batch, own * self.group + along(Axis("member", self.group, is_block=False))
            for steps, is_diagonal in self._walks(head, holds_keys=True):
                with writer.block(f"for step in range({steps}):"):
                    rows, m = (
                        writer.block_axis(writer.fresh_name("m"), self.m, step, f"step * {step}", side)
                        for side in (COLUMN, ROW)
                    )
                    query, gradient = (self._tile(each, head, rows, step) for each in (call.query, call.gradient))
                    self._weights(f"tl.dot({key}, tl.trans({query}))", head, m, n, is_diagonal)
                    writer.line(f"dv = tl.dot(weights.to({self.half}), {gradient}, dv)")
                    writer.line(f"slopes = weights * (tl.dot({value}, tl.trans({gradient})) - {self._delta(head, m)})")
                    writer.line(f"dk = tl.dot(slopes.to({self.half}), {query}, dk)")
        self._store(1, f"dk * {call.scale}", (batch, own), n)
        self._store(2, "dv", (batch, own), n)
        return self._finish(self.batch * call.key.shape[1] * blocks, self.knobs["warps"], self.knobs["stages"])

    def queries(self) -> KernelSource:
        writer, call, block, step = self.writer, self.call, self.block, self.step
        *head, number = self._program(self.batch, self.heads, blocks := ceil_div(self.m, block))
        writer.line(f"start = ({blocks - 1} - {writer.emit(number.value())}) * {block}")  # The last see the most keys.
        m = writer.block_axis("m", self.m, block, "start", COLUMN)
        query, gradient = (self._tile(each, head, m, block) for each in (call.query, call.gradient))
        delta, _ = self._delta(head, m), self._logsumexp(head, m)
        writer.line(f"dq = tl.zeros(({block}, {_padded(call.query)}), tl.float32)")
        for steps, is_diagonal in self._walks(head, holds_keys=False):
            with writer.block(f"for step in range({steps}):"):
                rows, n = (
                    writer.block_axis(writer.fresh_name("n"), self.n, step, f"step * {step}", side)
                    for side in (COLUMN, ROW)
                )
                key, value = (self._tile(each, self._shared(head), rows, step) for each in (call.key, call.value))
                self._weights(f"tl.dot({query}, tl.trans({key}))", head, m, n, is_diagonal)
                if n.is_ragged:
                    writer.line(f"weights = tl.where({n.name} < {self.n}, weights, 0)")
                writer.line(f"slopes = weights * (tl.dot({gradient}, tl.trans({value})) - {delta})")
                writer.line(f"dq = tl.dot(slopes.to({self.half}), {key}, dq)")
        self._store(0, f"dq * {call.scale}", head, m)
        return self._finish(self.batch * self.heads * blocks, self.knobs["warps"], self.knobs["stages"])

    def _walks(self, head: Sequence[Index], holds_keys: bool) -> list[tuple[str, bool]]:
        """The ranges of its loops, each with whether the causal order cuts its tiles."""
        step, size = self.step, self.m if holds_keys else self.n
        first, last = "0", str(ceil_div(size, step))
        if self.call.mask:
            self._find_span(head, holds_keys)
            first, last = f"first * {MASK_TILE // step}", f"tl.minimum(last * {MASK_TILE // step}, {last})"
        if not self.call.is_causal:
            return [(f"{first}, {last}", False)]
        low, high = f"tl.maximum(start // {step}, {first})", f"tl.minimum((start + {self.block}) // {step}, {last})"
        rest = f"tl.maximum({high}, {first}), {last}" if holds_keys else f"{first}, tl.minimum({low}, {last})"
        return [(f"{low}, {high}", True), (rest, False)]

    def _find_span(self, head: Sequence[Index], holds_keys: bool) -> None:
        """Emits the `first` tile that may have weight, and the one past the `last`."""
        writer, count = self.writer, self.shapes["peak"][2 if holds_keys else 3]
        others = along(writer.block_axis("others", count, next_power_of_two(count), None))
        own = along(writer.scalar_axis("tile", self.shapes["peak"][3 if holds_keys else 2], f"start // {MASK_TILE}"))
        down, across = (others, own) if holds_keys else (own, others)
        places = {"peak": (*broadcast(tuple(head), self.shapes["peak"][:2]), down, across), "norms": (*head, across)}
        peak, reach, norms, floor = (
            writer.emit(load(name, torch.float32, self._offset(name, places.get(name, (*head, down)))))
            for name in ("peak", "reach", "norms", "floor")
        )
        writer.line(f"is_empty = ({peak} - {floor} + {reach} * {norms} < {_UNDERFLOW}) | (others >= {count})")
        writer.line(
            f"first, last = tl.min(tl.where(is_empty, {count}, others)), tl.max(tl.where(is_empty, 0, others + 1))"
        )

    def _weights(self, product: str, head: Sequence[Index], m: Axis, n: Axis, is_diagonal: bool) -> None:
        writer, scale, shift, factor = self.writer, self.call.scale, self._logsumexp(head, m), math.log2(math.e)
        if self.call.mask:  # One FMA would overflow on a mask made of the lowest float.
            writer.line(f"weights = fast_exp2(({product} * {scale} + {self._mask(head, m, n)} - {shift}) * {factor})")
        else:
            writer.line(f"weights = fast_exp2({product} * {scale * factor} - {shift} * {factor})")
        if is_diagonal:
            writer.line(f"weights = tl.where({m.name} >= {n.name}, weights, 0)")

    def _program(self, *shape: int) -> Position:
        return unflatten(along(Axis("program", math.prod(shape), is_block=False)), shape)

    def _ragged(self, name: str, size: int, start: str) -> Axis:
        self.writer.block_axis(name, size, MASK_TILE, start, COLUMN)
        return Axis(name, size, is_ragged=True)

    def _shared(self, head: Sequence[Index]) -> Position:
        """Several query heads may share their keys."""
        return head[0], head[1] // self.group

    def _columns(self, operand: Node) -> Axis:
        return self.writer.block_axis(self.writer.fresh_name("d"), operand.shape[3], _padded(operand), None, ROW)

    def _tile(self, operand: Node, head: Sequence[Index], rows: Axis, block: int) -> str:
        columns = self._columns(operand)
        blocks = {rows: block, columns: _padded(operand)}
        return self.writer.dot_operand(operand, (*head, along(rows), along(columns)), blocks)

    def _logsumexp(self, head: Sequence[Index], m: Axis) -> str:
        """Of a row that sees no key it may be minus infinity."""
        node = self.call.logsumexp
        value = self.writer.evaluator.value(node, (*head, along(m), ZERO)[: len(node.shape)])
        return self.writer.emit(where(value.equals(-math.inf), 0, value) if self.call.mask else value)

    def _delta(self, head: Sequence[Index], m: Axis) -> str:
        return self.writer.emit(load("delta", torch.float32, self._offset("delta", (*head, along(m)))))

    def _mask(self, head: Sequence[Index], m: Axis, n: Axis) -> str:
        mask = self.call.mask
        return self.writer.emit(self.writer.evaluator.value(mask, broadcast((*head, along(m), along(n)), mask.shape)))

    def _offset(self, name: str, position: Sequence[Index]) -> Index:
        return weighted_sum(position, dense_strides(self.shapes[name]))

    def _store(self, index: int, text: str, head: Sequence[Index], rows: Axis) -> None:
        writer, spec = self.writer, self.writer.spec
        for number, (node, output) in enumerate(zip(spec.graph.outputs, spec.outputs, strict=True)):
            if node.args["index"] == index:
                columns, name = self._columns(node), writer.fresh_name("gradient")
                writer.line(f"{name} = {text}")
                offset = weighted_sum((*head, along(rows), along(columns)), output.strides)
                writer.emit(store(f"out{number}", output.dtype, offset, variable(name, torch.float32, [rows, columns])))

    def _finish(self, programs: int, warps: int, stages: int = 1) -> KernelSource:
        self.writer.pdl_trigger()
        return self.writer.finish(programs, warps, stages)


def _largest(tile: str) -> str:
    """NaN counts as infinite."""
    return f"tl.max(tl.where({tile} == {tile}, {tile}, {_INFINITY}))"
