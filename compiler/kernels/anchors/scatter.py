"""Scatters. The output holds the base already, so a kernel walks only the updates."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from compiler.ir.layout import ALIGNMENT, ceil_div, memory_order, next_power_of_two
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import Writer
from compiler.lowering.evaluator import Site
from compiler.lowering.index import along, unflatten, weighted_sum
from compiler.lowering.memory import store
from compiler.lowering.ops.scatters import accumulates, target, update, update_shape
from compiler.lowering.value import apply, typed

_MOST_PER_THREAD = 32


class Updates(Variant):
    name = "updates"

    def space(self) -> Space:
        return {"block": powers_of_two(32, 4096, self.spec.sizes["elements"]), "warps": (1, 2, 4, 8)}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        per_thread = min(8, ALIGNMENT // self.spec.outputs[0].dtype.itemsize)
        spread = next_power_of_two(self.spec.sizes["elements"] // (2 * self.device.processors))
        ideal = max(128, min(128 * per_thread, spread))
        for block in self.space()["block"]:
            cost = (LAUNCH_US + self.memory_us) * (1 + 0.05 * abs(math.log2(block / ideal)))
            yield cost, {"block": block, "warps": max(1, min(8, block // (32 * per_thread)))}

    def objection(self, knobs: Knobs) -> str | None:
        return self.tile_objection(knobs["block"], knobs["warps"], _MOST_PER_THREAD)

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, (node,), (output,) = Writer(self.spec, self.device), self.spec.anchors, self.spec.outputs
        shape, elements, block = update_shape(node), self.spec.sizes["elements"], knobs["block"]
        element = writer.block_axis("element", elements, block, f"program * {block}")
        order = memory_order(output.strides) if len(shape) == len(output.shape) else None
        site = Site(writer.evaluator, node, unflatten(along(element), shape, order), ())
        writer.pdl_wait()
        writer.pdl_trigger()
        position = target(site)
        for index in position:  # Each is checked, even where the address does not depend on it.
            writer.emit(index.value())
        # Equal updates of one place are still one addition each.
        value = replace(apply("{0}", typed(update(site))), axes=frozenset([element]))
        written = store("out0", output.dtype, weighted_sum(position, output.strides), value)
        if accumulates(node):
            arguments = written.template.removeprefix("tl.store(").removesuffix(")")
            written = replace(written, template=f'tl.atomic_add({arguments}, sem="relaxed")')
        writer.emit(written)
        return [writer.finish(ceil_div(elements, block), knobs["warps"])]
