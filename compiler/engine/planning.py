"""One captured graph's plans, and the key under which its tuning is stored. Neither needs the device to be present."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from compiler.engine.settings import Settings
from compiler.fusion.plan import Plan
from compiler.fusion.planner import fuse
from compiler.fusion.scatters import State
from compiler.ir.aten import is_view
from compiler.ir.graph import Graph, InputOrder, Node
from compiler.ir.options import Switches
from compiler.ir.serialization import digest, graph_to_json
from compiler.passes.simplify import simplify
from compiler.support.torch_private import fp32_precision

LAUNCH_OPTIONS = frozenset({"dependent_launch", "parallel_branches", "cuda_graph"})  # They change nothing in a plan.

_RELAYOUTS = {"aten.view.default", "aten._unsafe_view.default", "aten.clone.default", "aten.alias.default"}
_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking"}


@dataclass
class Simplified:
    graph: Graph
    switches: Switches
    plan: Plan | None = None


class Planner:
    def __init__(
        self,
        graph: Graph,
        device: str,
        settings: Settings,
        keyed_inputs: InputOrder | None = None,
        state: State | None = None,
    ) -> None:
        self.graph, self._device, self._settings, self._keyed_inputs = graph, device, settings, keyed_inputs
        self._state = state or {}
        flags = {"matmul": fp32_precision("cuda", "matmul"), "convolution": fp32_precision("cuda", "conv")}
        self.tf32 = frozenset(kind for kind, flag in flags.items() if flag == "tf32" and device == "cuda")
        self._simplified: dict[frozenset[str], Simplified] = {}

    def simplify(self, disabled: frozenset[str]) -> Simplified:
        disabled = (disabled | self._settings.disable) - LAUNCH_OPTIONS
        if disabled not in self._simplified:
            switches = Switches(disabled)
            graph = simplify(self.graph, self._device, switches, self._settings.freeze, self._settings.owns_cache)
            self._simplified[disabled] = Simplified(graph, switches)
        return self._simplified[disabled]

    def fuse(self, simple: Simplified) -> Plan:
        if simple.plan is None:
            simple.plan = fuse(
                simple.graph, self._device, simple.switches, self._settings.freeze, self.tf32, self._state
            )
        return simple.plan

    def plan_for(self, disabled: frozenset[str]) -> Plan:
        return self.fuse(self.simplify(disabled))

    @cached_property
    def key(self) -> str:
        """The first part is the same for one model at any size. The whole is the same on any device."""
        frozen = self._settings.freeze
        details = [graph_to_json(self._keyed, with_devices=False), frozen, sorted(self.tf32)]
        return f"{self.family(frozen)}-{digest(details, 12)}"

    def family(self, frozen: bool) -> str:
        return digest([[node.op for node in self._keyed.nodes if not is_view(node)], frozen], 8)

    @cached_property
    def _keyed(self) -> Graph:
        graph = _without_layouts(self.graph)
        return graph if self._keyed_inputs is None else graph.with_inputs(self._keyed_inputs)

    def rewritten(self, graph: Graph) -> Planner:
        """For another form of the graph, which is known by the same keys."""
        other = Planner(graph, self._device, self._settings, None, self._state)
        other._keyed = self._keyed
        return other

    def for_gpu(self) -> Planner:
        """As if the model had been captured on a GPU."""
        if self._device == "cuda":
            return self
        return Planner(self.graph.moved("cuda"), "cuda", self._settings, self._keyed_inputs, self._state)


def _without_layouts(graph: Graph) -> Graph:
    """Each device's kernels give their results other strides, so torch copies in other places."""
    copies: dict[Node, Node] = {node: node for node in graph.inputs}
    nodes = []
    for node in graph.nodes:
        if node.op in _RELAYOUTS or (node.op == "aten._to_copy.default" and node.dtype == node.source.dtype):
            copies[node] = copies[node.source]
            continue
        copy = copies[node] = node.with_operands(copies.__getitem__)
        copy.args = {name: value for name, value in copy.args.items() if name not in _PLACEMENT}
        # Of several results, such as a norm's statistics, those in use show in the nodes that pick them.
        copy.result = replace(node.type, strides=()) if node.is_tensor else None
        nodes.append(copy)
    return Graph(graph.inputs, nodes, [copies[node] for node in graph.outputs])
