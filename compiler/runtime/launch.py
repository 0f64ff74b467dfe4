"""One kernel, ready to run as one of its candidates."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from compiler.build.pool import build
from compiler.fusion.spec import KernelSpec
from compiler.ir.aten import call, run_graph
from compiler.ir.device import Device
from compiler.ir.graph import Graph, map_operands
from compiler.ir.layout import ALIGNMENT, allocate, conform, same_layout
from compiler.kernels import registry
from compiler.kernels.anchors.library import Library
from compiler.kernels.anchors.row_blocks import row_blocks
from compiler.kernels.candidate import ATEN, Candidate
from compiler.kernels.source import KernelSource, Parameter
from compiler.lowering.ops.scatters import SLICE_SCATTER
from compiler.support.tensors import copy_of
from compiler.support.torch_private import convolve_without_tf32, current_stream_id


@dataclass(frozen=True)
class Machine:
    """Where kernels run."""

    torch_device: torch.device
    device: Device
    """What they are generated for."""
    interprets: bool = False
    uses_pdl: bool = False
    """Programmatic dependent launch: a kernel may start while the one before it drains."""

    def with_options(self, disabled: frozenset[str]) -> Machine:
        has_pdl = self.device.capability >= 90 and self.torch_device.type == "cuda"
        return replace(self, uses_pdl=has_pdl and "dependent_launch" not in disabled)


class Kernel:
    def __init__(self, spec: KernelSpec, candidate: Candidate, machine: Machine) -> None:
        self.spec, self.candidate, self._machine = spec, candidate, machine
        variant = registry.variant_of(spec, candidate, machine.device)
        self._library = variant if isinstance(variant, Library) else None
        self._blocks = row_blocks(spec) if self._library else None
        self._generated = [Generated(source, machine) for source in registry.sources(spec, candidate, machine.device)]

    def twin(self) -> Kernel:
        """The same kernel with counters of its own, so that both can run at once."""
        return Kernel(self.spec, self.candidate, self._machine)

    @property
    def allocates(self) -> bool:
        """Whether torch makes its outputs, which then cannot be given planned places."""
        has_out_variant = self._blocks or (
            self._library and self.spec.kind == "matmul" and not self.spec.multiplies_codes
        )
        return not self._generated and not has_out_variant

    @property
    def generated_launches(self) -> int:
        return len(self._generated)

    @property
    def local_bytes(self) -> int:
        """The most that one of its threads spills."""
        return max((generated.local_bytes for generated in self._generated), default=0)

    @property
    def library_calls(self) -> int:
        if self.candidate == ATEN:
            return len(self.spec.op_names)
        if self._blocks:
            return self._blocks.shape[0]
        return len(self.spec.anchors) if self._library else 0

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> Sequence[Tensor]:
        if self.allocates:
            return self.copied_into(inputs, {})
        outputs = outputs or [allocate(tensor, self._machine.torch_device) for tensor in self.spec.outputs]
        if self.spec.base is not None:
            copy_unless_there(outputs[0], inputs[self.spec.base])
        if self._library and not self._generated:
            self._multiply_into(self._library, inputs, outputs)
        elif self._library:
            strides = self._library.result_type.strides
            results = self._in_aten(self._library.gemms, inputs)
            inputs = [*inputs, *(conform(result, strides) for result in results)]
        scratch: dict[str, Tensor] = {}
        for generated in self._generated:
            generated(inputs, outputs, scratch)
        return outputs

    def copied_into(self, inputs: Sequence[Tensor], places: Mapping[int, Tensor]) -> list[Tensor]:
        """Runs a kernel that `allocates`. The outputs that have `places`, by their numbers, are copied there."""
        if places and self.spec.base is not None and places[0].data_ptr() == inputs[self.spec.base].data_ptr():
            return run_graph(self.spec.graph, inputs, partial(_call_overwriting, inputs[self.spec.base]))
        return self._owned(self._in_aten(self.spec.graph, inputs), inputs, places)

    def _in_aten(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        # In our layout cuDNN may choose TF32 where in the user's it did not.
        is_exact = self.spec.kind == "convolution" and not self.spec.tf32 and self._machine.torch_device.type == "cuda"
        return run_graph(graph, inputs, _call_without_tf32 if is_exact else call)

    def _multiply_into(self, library: Library, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        values: dict[Any, Any] = dict(zip(self.spec.graph.inputs, inputs, strict=True))
        for node in library.gemms.nodes:
            args = map_operands(node.args, values.__getitem__)
            if node in self.spec.anchors and (blocks := self._blocks):
                by_rows = args.keys() & {"mat1" if "mat1" in args else "self", "row_scales"}
                for number, out in enumerate(outputs[0].as_strided(blocks.shape, blocks.strides)):
                    rows = {name: args[name].narrow(0, number * len(out), len(out)) for name in by_rows}
                    call(node.op.replace(".default", ".out"), args | rows | {"out": out})
            elif node in self.spec.anchors:
                out = outputs[self.spec.anchors.index(node)]
                call(node.op.replace(".default", ".out"), args | {"out": out})
            else:
                values[node] = call(node.op, args)

    def _owned(self, results: list[Tensor], inputs: Sequence[Tensor], places: Mapping[int, Tensor]) -> list[Tensor]:
        """Each result in its planned layout, in memory that nothing else uses."""
        taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        owned = []
        for number, (result, planned) in enumerate(zip(results, self.spec.outputs, strict=True)):
            is_misplaced = result.data_ptr() % ALIGNMENT or result.untyped_storage().data_ptr() in taken
            if number in places:
                result = places[number].copy_(result)
            elif not same_layout(result.shape, result.stride(), planned.strides):
                result = conform(result, planned.strides)
            elif is_misplaced:
                result = copy_of(result)  # It may be a broadcast, which cannot be written to.
            taken.add(result.untyped_storage().data_ptr())
            owned.append(result)
        return owned


def copy_unless_there(place: Tensor, tensor: Tensor) -> Tensor:
    """For two tensors of one type, which either are the same memory or share none."""
    return place if place.data_ptr() == tensor.data_ptr() else place.copy_(tensor)


def _call_overwriting(base: Tensor, op: str, args: dict[str, Any]) -> Any:
    """The one op that reads `base` is a scatter, and runs as its in-place form."""
    if args.get("self") is not base:
        return call(op, args)
    if op == SLICE_SCATTER:
        call("aten.slice.Tensor", args).copy_(args["src"])
        return base
    name, _, overload = op.rpartition(".")
    return call(f"{name}_.{overload}", args)


def _call_without_tf32(op: str, args: dict[str, Any]) -> Any:
    return convolve_without_tf32(*args.values()) if op == "aten.convolution.default" else call(op, args)


class Generated:
    """One Triton kernel. Triton is imported late, since many machines lack it."""

    def __init__(self, source: KernelSource, machine: Machine) -> None:
        self._source, self._machine = source, machine
        self._launch = None if machine.interprets else launcher_of(source, machine)
        self._counters = {
            parameter.name: torch.zeros(parameter.number, dtype=parameter.dtype, device=machine.torch_device)
            for parameter in source.parameters
            if parameter.role == "counters"
        }

    @property
    def local_bytes(self) -> int:
        from compiler.build.triton_private import local_bytes

        machine = self._machine
        return 0 if machine.interprets else local_bytes(_loaded(self._source, machine.device, machine.torch_device))

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: dict[str, Tensor]) -> None:
        """The launches of one candidate share their `scratch`, by name."""
        for each in self._source.parameters:
            if each.role == "scratch" and each.name not in scratch:
                scratch[each.name] = torch.empty(each.number, dtype=each.dtype, device=self._machine.torch_device)
        arguments = [self._argument(parameter, inputs, outputs, scratch) for parameter in self._source.parameters]
        if self._launch:
            self._launch(current_stream_id(self._machine.torch_device.index), *arguments)
        else:
            from compiler.build.interpreter import interpret

            interpret(self._source, arguments)

    def _argument(
        self, parameter: Parameter, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: dict[str, Tensor]
    ) -> Any:
        if parameter.role == "counters":
            return self._counters[parameter.name]
        if parameter.role == "scratch":
            return scratch[parameter.name]
        tensor = (inputs if parameter.role == "input" else outputs)[parameter.number]
        if tiles := parameter.descriptor:
            from compiler.build.triton_private import TensorDescriptor

            return TensorDescriptor(tensor, list(tiles.shape), list(tiles.strides), list(tiles.block))
        return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def launcher_of(source: KernelSource, machine: Machine) -> Callable[..., None]:
    """A function of a stream and the arguments. It waits for the build."""
    from compiler.build.triton_private import launcher

    return launcher(_loaded(source, machine.device, machine.torch_device), source.programs, machine.uses_pdl)


@lru_cache(maxsize=4096)
def _loaded(source: KernelSource, device: Device, gpu: torch.device) -> Any:
    """A binary is loaded onto one GPU, so each has its own."""
    from compiler.build.triton_private import unpacked

    return unpacked(source.request(device.arch), build(source, device).result())
