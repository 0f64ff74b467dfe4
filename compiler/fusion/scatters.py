"""Chooses the scatters that get a kernel although they could be inlined, and lets scatters write into their bases."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from compiler.fusion.cats import BYTES_PER_LAUNCH
from compiler.fusion.groups import Grouping
from compiler.fusion.plan import Plan, Slot, Step
from compiler.fusion.storage import Storage
from compiler.fusion.strides import view_base, view_chain
from compiler.ir.graph import Graph, Node
from compiler.ir.layout import same_layout
from compiler.ir.options import Switches
from compiler.ir.serialization import numbering
from compiler.lowering.ops.scatters import is_scatter, must_keep_order, needs_own_kernel, update_shape
from compiler.lowering.ops.table import refusal
from compiler.passes.phases import RUN

State = Mapping[int, int]
"""The inputs that a plan may overwrite, each with the number of the output that is its new value."""


def small_scatters(graph: Graph, grouping: Grouping, storage: Storage, switches: Switches, state: State) -> set[Node]:
    """Those that, by `grouping` and `storage`, would rewrite all of a base that is in memory and then dead."""
    updates = {(graph.inputs[place], view_base(graph.outputs[number])) for place, number in state.items()}
    scatters = [node for node in graph.nodes if is_scatter(node) and not refusal(node, grouping.device)]
    place = numbering(graph) if scatters else {}
    chosen: set[Node] = set()

    def may_overwrite(node: Node) -> bool:
        bases = [base for base, _ in view_chain(node.source)]
        is_last = all(place[user] <= place[node] for base in bases for user in grouping.users[base])
        is_own = grouping.phase[bases[-1]] == grouping.phase[node] >= RUN and bases[-1].type.numel == node.type.numel
        return is_last and is_own and not needs_own_kernel(node) and not must_keep_order(node)

    eligible = set(filter(may_overwrite, scatters))
    wanted = {node.source for node in scatters if needs_own_kernel(node)}
    for last in (node for node in scatters if node in eligible):
        layouts = [buffer.type.strides for buffer in storage.buffers_of(last)]
        if last not in wanted and not any(same_layout(last.shape, each, storage.layouts[last]) for each in layouts):
            continue
        chain = [last]
        while (base := view_base(chain[-1].source)) in eligible and not (base in chosen or storage.buffers_of(base)):
            chain.append(base)
        is_written = base in chosen or base in grouping.group_of or any(b.writer for b in storage.buffers_of(base))
        is_written = is_written or ((base, last) in updates and "state_in_place" not in switches.disabled)
        # Updates that are computed from the base are stored first, since the kernel must not read what it writes.
        kernels = [1 + len(grouping.operands_reading_base(node)) for node in chain]
        moved = sum(count * math.prod(update_shape(node)) for count, node in zip(kernels, chain, strict=True))
        saved = 2 * (last.type.numel - moved) * last.dtype.itemsize
        if is_written and saved > (sum(kernels) - 1) * BYTES_PER_LAUNCH and switches.use("scatter_in_place"):
            chosen.update(chain)
    return chosen


def overwriting_bases(plan: Plan, switches: Switches, state: State) -> Plan:
    """Gives each scatter its base's buffer as its output, where nothing reads that afterwards."""
    results = [buffer for buffer, _ in plan.outputs]
    bases = {step.outputs[0]: step.inputs[step.spec.base].buffer for step in plan.steps if step.spec.base is not None}
    first_updates = set()
    for place, number in state.items():
        chain = [results[number]]
        while chain[-1] in bases:
            chain.append(bases[chain[-1]])
        old, new = plan.buffers[place], plan.outputs[number][1]
        is_alike = (old.shape, old.dtype) == (new.shape, new.dtype) and same_layout(old.shape, old.strides, new.strides)
        if chain[-1] == place and is_alike and set(chain[1:]).isdisjoint(results):
            first_updates.update(chain[-2:-1])
    last_read = {slot.buffer: number for number, step in enumerate(plan.steps) for slot in step.inputs}
    last_read |= {buffer: len(plan.steps) for buffer, _ in plan.outputs}
    writers = {buffer: step for step in plan.steps for buffer in step.outputs}
    renamed: dict[int, int] = {}
    for number, step in enumerate(plan.steps):
        if step.spec.base is None or step.phase not in ("run", "backward"):
            continue
        buffer = step.inputs[step.spec.base].buffer
        is_whole = plan.buffers[buffer].extent == step.spec.outputs[0].extent
        is_dead = last_read[buffer] == number and _reads_only_as_base(step, buffer)
        is_state = step.outputs[0] in first_updates
        option = "state_in_place" if is_state else "scatter_in_place"
        if is_whole and is_dead and (is_state or _owns(step, writers.get(buffer))) and switches.use(option):
            renamed[step.outputs[0]] = renamed.get(buffer, buffer)
    if not renamed:
        return plan
    steps = tuple(
        replace(
            step,
            inputs=tuple(Slot(renamed.get(slot.buffer, slot.buffer), slot.offset) for slot in step.inputs),
            outputs=tuple(renamed.get(buffer, buffer) for buffer in step.outputs),
        )
        for step in plan.steps
    )
    outputs = tuple((renamed.get(buffer, buffer), tensor) for buffer, tensor in plan.outputs)
    return replace(plan, steps=steps, outputs=outputs)


def _reads_only_as_base(step: Step, buffer: int) -> bool:
    graph = step.spec.graph
    inputs = [node for node, slot in zip(graph.inputs, step.inputs, strict=True) if slot.buffer == buffer]
    return sum(operand in inputs for node in graph.nodes for operand in node.operands) == 1


def _owns(step: Step, writer: Step | None) -> bool:
    """Whether each run of the step gets a fresh base. A custom op may return a tensor that it keeps."""
    if writer is None or writer.phase != step.phase:
        return False
    return writer.spec.kind != "aten" or writer.spec.anchors[0].op.startswith("aten.")
