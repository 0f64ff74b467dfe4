"""The parts of writing a kernel that every anchor shares: axes, the epilogue, parameters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.ir.graph import Node
from compiler.kernels.emitter import Emitter
from compiler.kernels.source import Descriptor, KernelSource, Parameter
from compiler.lowering.epilogue_index import propagate_all
from compiler.lowering.evaluator import Evaluator
from compiler.lowering.index import Index, Position, weighted_sum
from compiler.lowering.memory import mask_for, store
from compiler.lowering.value import Axis, Value, apply, typed, where

COLUMN, ROW = "[:, None]", "[None, :]"


@dataclass(frozen=True)
class Output:
    pointer: str
    dtype: torch.dtype
    offset: Index
    value: Value

    def stored(self) -> Value:
        return store(self.pointer, self.dtype, self.offset, self.value)


class Writer(Emitter):
    def __init__(self, spec: KernelSpec, device: Device) -> None:
        super().__init__()
        self.spec, self.device = spec, device
        self.evaluator = Evaluator(spec.graph, spec.index_type)
        inputs = [
            Parameter(f"in{number}", "input", number, node.dtype, node.args["alignment"])
            for number, node in enumerate(spec.graph.inputs)
        ]
        outputs = [Parameter(f"out{number}", "output", number, out.dtype) for number, out in enumerate(spec.outputs)]
        self.parameters = {parameter.name: parameter for parameter in (*inputs, *outputs)}
        self.line(f"program = {self.as_index('tl.program_id(0)')}")

    def as_index(self, text: str) -> str:
        return f"tl.cast({text}, tl.int64)" if self.spec.index_type == torch.int64 else text

    def scalar_axis(self, name: str, size: int, text: str) -> Axis:
        if size > 1 and text != name:
            self.line(f"{name} = {self.as_index(text)}")
        return Axis(name, size, is_block=False)

    def block_axis(self, name: str, size: int, block: int, start: str | None, orientation: str = "") -> Axis:
        """`block` positions of `range(size)`, beginning at `start`."""
        lanes = self.as_index(f"tl.arange(0, {block})") + orientation
        self.line(f"{name} = {start} + {lanes}" if start else f"{name} = {lanes}")
        return Axis(name, size, is_ragged=size % block != 0)

    def describe(self, pointer: str, descriptor: Descriptor) -> str:
        """Adds a TMA descriptor for an operand as a second parameter, and returns its name."""
        name = f"{pointer}_tiles"
        while name in self.parameters and self.parameters[name].descriptor != descriptor:
            name += "_"
        self.parameters[name] = replace(self.parameters[pointer], name=name, descriptor=descriptor)
        return name

    def dot_operand(self, operand: Node, position: Position, blocks: Mapping[Axis, int]) -> str:
        """Emits a whole tile in the operand's own dtype, with zeros outside the tensor."""
        value = self.evaluator.value(operand, position)
        tile = value.to(operand.dtype)
        if tile.role != "load" or not set(blocks) <= tile.axes:
            inside = mask_for((), frozenset(blocks))
            tile = (where(inside, value, 0) if inside else typed(value)).to(operand.dtype)
            tile = apply(f"tl.broadcast_to({{0}}, {tuple(blocks.values())})", tile)
        return self.emit(tile)

    def pdl_wait(self) -> None:
        """Emits the PDL wait. With PDL a kernel starts early, and must touch no memory before this."""
        if self.device.capability >= 90:
            self.line("gdc_wait()")

    def pdl_trigger(self) -> None:
        """Emits the PDL trigger. GEMMs do so after their main loop: any sooner, the next kernel competes for SMs."""
        if self.device.capability >= 90:
            self.line("gdc_launch_dependents()")

    def place(self, seeds: Mapping[Node, Position], values: Mapping[Node, Value] | None = None) -> None:
        """Sets the anchors' positions, and supplies the values there that the kernel computes itself."""
        self.evaluator.positions = propagate_all(self.spec.graph.nodes, seeds, self.evaluator.row)
        for node, value in (values or {}).items():
            self.evaluator.provide(node, value)

    def outputs(self) -> list[Output]:
        """The epilogue: each output's value at the positions last given to `place`."""
        at, results = self.evaluator.positions, zip(self.spec.graph.outputs, self.spec.outputs, strict=True)
        return [
            Output(f"out{number}", out.dtype, weighted_sum(at[node], out.strides), self.evaluator.value(node, ()))
            for number, (node, out) in enumerate(results)
            if node in at
        ]

    def store_outputs(self) -> None:
        for output in self.outputs():
            self.emit(output.stored())

    def finish(self, programs: int, warps: int, stages: int = 1) -> KernelSource:
        body = "\n".join(self.lines)
        words = set(re.findall(r"\w+", body))
        parameters = tuple(parameter for name, parameter in self.parameters.items() if name in words)
        name = "_".join(list(dict.fromkeys(self.spec.op_names))[:4])
        name = f"{re.sub(r'[^a-z0-9_]', '', name.lower())}_{self.spec.signature[-6:]}"
        text = f"@triton.jit\ndef {name}({', '.join(parameter.name for parameter in parameters)}):\n{body}\n"
        return KernelSource(name, text, parameters, programs, warps, stages)
