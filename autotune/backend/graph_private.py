"""What Dynamo knows of the graph that it is handing over, under private names."""

from __future__ import annotations

from typing import Any

from torch import fx, nn
from torch._dynamo import config
from torch._dynamo.symbolic_convert import InstructionTranslator

from compiler.frontend.dynamo.trace import GraphBreak


def traced_modules() -> list[nn.Module]:
    """The modules that the frame has used, the outermost first. Only while Dynamo is calling the backend."""
    tracked = InstructionTranslator.current_tx().output.side_effects.keepalive
    return [value for value in tracked if isinstance(value, nn.Module)]


def is_all_dynamic() -> bool:
    """Whether the user passed `dynamic=True`. Only while Dynamo is calling the backend."""
    return not config.assume_static_by_default


def is_static(placeholder: fx.Node) -> bool:
    """A module's parameter or buffer, or a tensor marked with `mark_static_address`."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def break_after(graph: fx.GraphModule) -> GraphBreak | None:
    cause: Any = getattr(graph, "compile_subgraph_reason", None)
    return GraphBreak(cause.reason, cause.user_stack) if cause and cause.graph_break else None
