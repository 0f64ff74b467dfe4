"""Times a graph's linear layers alone, at full precision and in each narrow format."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import torch

from compiler.engine.choosing import Builds
from compiler.engine.kernel_clock import KernelClock
from compiler.engine.planning import Planner
from compiler.engine.settings import Settings
from compiler.fusion.plan import Plan
from compiler.fusion.spec import KernelSpec
from compiler.ir.graph import Graph, Node, TensorType, input_node
from compiler.ir.layout import dense_strides
from compiler.ir.options import Switches
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate
from compiler.narrow.formats import Format
from compiler.narrow.layers import Layer, follows_norm
from compiler.narrow.rewrite import Narrowed, bounding_projection, narrowed
from compiler.narrow.weights import NarrowWeight
from compiler.passes.builder import Builder
from compiler.runtime.launch import Kernel, Machine
from compiler.support.errors import KernelError
from compiler.support.memory import release_cached_memory
from compiler.verify import verified_cache
from compiler.verify.domains import make_operands

Option = tuple[Layer, Format | None]

_BEST_FEW = 3
_FUSED_SHARE = 0.2  # Of a narrowing kernel's time, where the kernel that makes the activation does that work.


def time_layers(options: Sequence[Option], machine: Machine, settings: Settings) -> dict[Option, float]:
    """Microseconds. Layers of one shape are timed once, and the times are cached."""
    alike = {_shape(*option): option for option in options}
    plans = {shape: _plan(*option, settings) for shape, option in alike.items()}
    times = _time_kernels({step.spec for plan in plans.values() for step in plan.call_steps}, machine, settings)
    every = [each.node for layer, _ in options for each in layer.projections]

    def time_of(layer: Layer, format: Format | None) -> float:
        is_bounded = format and bounding_projection(layer.projections[0].node, dict.fromkeys(every, format))
        share = _FUSED_SHARE if format and format.narrows_activations and (is_bounded or follows_norm(layer)) else 1
        specs = [step.spec for step in plans[_shape(layer, format)].call_steps]
        return sum(times[spec.signature] * (1 if spec.flops else share) for spec in specs)

    return {option: time_of(*option) for option in options}


def _shape(layer: Layer, format: Format | None) -> Hashable:
    return layer.rows, layer.depth, layer.dtype, layer.widths, format


def _plan(layer: Layer, format: Format | None, settings: Settings) -> Plan:
    def given(shape: tuple[int, ...], dtype: torch.dtype) -> TensorType:
        return TensorType(shape, dense_strides(shape), dtype, "cuda")

    build, source = Builder("cuda", Switches(), {}), input_node(given((layer.rows, layer.depth), layer.dtype))
    inputs, outputs, projections = [source], list[Node](), dict[Node, Narrowed]()
    for width in layer.widths:
        inputs.append(weight := input_node(given((width, layer.depth), layer.dtype), "weight"))
        outputs.append(
            build.make("aten.mm.default", (layer.rows, width), layer.dtype, source, build.permute(weight, (1, 0)))
        )
        if format:
            parts = NarrowWeight.empty(width, layer.depth, format, torch.device("meta")).tensors
            inputs += (nodes := [input_node(given(tuple(each.shape), each.dtype), "constant") for each in parts])
            projections[outputs[-1]] = Narrowed(format, *nodes)
    graph: Graph = narrowed(build.finish(inputs, outputs), projections, inputs)
    # Merged, each result would be copied out, which it is not in a model.
    return Planner(graph, "cuda", replace(settings, freeze=True)).plan_for(frozenset({"merge_projections"}))


def _time_kernels(specs: set[KernelSpec], machine: Machine, settings: Settings) -> Mapping[str, float]:
    keys = {spec: verified_cache.race_key(machine, ["time", spec.signature]) for spec in specs}
    times = {spec.signature: time for spec, key in keys.items() if (time := verified_cache.find(key))}
    untimed = {spec.signature: spec for spec in specs if spec.signature not in times}
    builds, rivals = Builds({}, machine), {spec: _likeliest(spec, machine) for spec in untimed.values()}
    pending = [future for spec, each in rivals.items() for rival in each for future in builds.start(spec, rival)]
    for future in pending:
        future.exception()
    device = machine.torch_device
    clock = KernelClock(device, settings.workspaces[device].streams)
    for spec, candidates in rivals.items():
        settings.on_phase("narrow")
        time_of, found = clock.for_operands(spec, make_operands(spec, torch.Generator(device))), [torch.inf]
        for candidate in (each for each in candidates if builds.is_ready(spec, each)):
            with contextlib.suppress(KernelError):
                found.append(time_of(Kernel(spec, candidate, machine)))
        times[spec.signature] = min(found)
        verified_cache.record(keys[spec], min(found))
    clock.release()
    release_cached_memory(device)
    return times


def _likeliest(spec: KernelSpec, machine: Machine) -> list[Candidate]:
    """With the library, wherever that multiplies the operands as they are."""
    ranked = registry.suggestions(spec, machine.device)
    library = [each for each in ranked if each.variant == "library" and not spec.widens_weights]
    return list(
        dict.fromkeys([*[each for each in ranked if each.settings][: _BEST_FEW if spec.flops else 1], *library])
    )
