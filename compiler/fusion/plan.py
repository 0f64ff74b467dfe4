"""The plan: which kernels run, in which order, on which buffers. Plain data, with no weights in it."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from compiler.fusion.spec import KernelSpec
from compiler.ir.graph import Origin, TensorType
from compiler.ir.serialization import type_from_json, type_to_json

Phase = Literal["constant", "prepare", "run", "backward"]
"""What a step depends on: nothing, the weights, a call's arguments, or the gradients of its results."""


class Slot(NamedTuple):
    """Where an operand starts. Its shape and strides are in the kernel's spec."""

    buffer: int
    offset: int


class Part(NamedTuple):
    """Where an output starts in a buffer of which other steps write the rest."""

    offset: int
    whole: TensorType


@dataclass(frozen=True)
class Step:
    spec: KernelSpec
    inputs: tuple[Slot, ...]
    outputs: tuple[int, ...]
    phase: Phase
    origins: tuple[Origin, ...] = ()
    unsupported: str | None = None
    """Why no kernel is generated for it."""
    parts: tuple[Part | None, ...] = ()
    """For each output that is a slice of its buffer. Empty if none is."""

    @property
    def writes(self) -> list[tuple[int, Part | None]]:
        return list(zip(self.outputs, self.parts or [None] * len(self.outputs), strict=True))

    @property
    def overwrites(self) -> bool:
        """Whether it is a scatter that writes into its base."""
        return self.spec.base is not None and self.inputs[self.spec.base].buffer == self.outputs[0]

    @property
    def buffers(self) -> list[int]:
        return [*(slot.buffer for slot in self.inputs), *self.outputs]

    @property
    def where(self) -> str:
        return str(self.origins[0]) if self.origins else ""


@dataclass(frozen=True)
class Plan:
    buffers: tuple[TensorType, ...]
    """The graph's inputs come first."""
    steps: tuple[Step, ...]
    outputs: tuple[tuple[int, TensorType], ...]
    """Each output is the whole of one buffer, seen as this type."""
    frozen: bool
    options: frozenset[str]
    """The options that changed this plan."""

    def runs_once(self, step: Step) -> bool:
        return step.phase == "constant" or (self.frozen and step.phase == "prepare")

    @property
    def call_steps(self) -> list[Step]:
        return [step for step in self.steps if not self.runs_once(step)]

    @property
    def overwritten(self) -> list[int]:
        """The graph's inputs that it writes into."""
        fresh = {buffer for step in self.steps if not step.overwrites for buffer in step.outputs}
        return sorted({step.outputs[0] for step in self.steps if step.overwrites} - fresh)

    def tunable(self) -> list[tuple[KernelSpec, int]]:
        """Each distinct kernel that runs in every call, and how often."""
        return list(Counter(step.spec for step in self.call_steps if step.spec.kind != "aten").items())

    def to_json(self) -> dict[str, Any]:
        numbers = {spec: number for number, spec in enumerate(dict.fromkeys(step.spec for step in self.steps))}
        steps = [
            {
                "spec": numbers[step.spec],
                "inputs": [list(slot) for slot in step.inputs],
                "outputs": list(step.outputs),
                "phase": step.phase,
                "origins": [asdict(origin) for origin in step.origins],
                "unsupported": step.unsupported,
                "offsets": [part and part.offset for part in step.parts],
            }
            for step in self.steps
        ]
        return {
            "buffers": [type_to_json(buffer) for buffer in self.buffers],
            "specs": [spec.to_json() for spec in numbers],
            "steps": steps,
            "outputs": [[buffer, type_to_json(tensor)] for buffer, tensor in self.outputs],
            "frozen": self.frozen,
            "options": sorted(self.options),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Plan:
        specs = [KernelSpec.from_json(spec) for spec in data["specs"]]
        buffers = tuple(type_from_json(buffer) for buffer in data["buffers"])
        steps = tuple(
            Step(
                specs[step["spec"]],
                tuple(Slot(*slot) for slot in step["inputs"]),
                tuple(step["outputs"]),
                step["phase"],
                tuple(Origin(**origin) for origin in step["origins"]),
                step["unsupported"],
                tuple(
                    None if offset is None else Part(offset, buffers[buffer])
                    for buffer, offset in zip(step["outputs"], step["offsets"], strict=False)
                ),
            )
            for step in data["steps"]
        )
        outputs = tuple((buffer, type_from_json(tensor)) for buffer, tensor in data["outputs"])
        return Plan(buffers, steps, outputs, data["frozen"], frozenset(data["options"]))
