"""`checkpoint()` in Dynamo's graph, which is also run for real: in checks, in timings and in place of a plan.

Torch's own op is only meant to be traced. Run, it recomputes with other dropout masks in 2.14, and not at all in 2.11.
"""

from typing import Any

from torch import fx
from torch._guards import active_fake_mode
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from compiler.support.draws import draws_are_private, repeating_private_draws


def checkpointed(body: fx.GraphModule, *operands: Any, **options: Any) -> Any:
    if active_fake_mode():
        return tag_activation_checkpoint(body, *operands, **options)

    def run(*saved: Any) -> Any:
        return body(*operands)

    # Dynamo made operands of the buffers too, and a saved tensor may not be written to. The others name the device.
    saved = [each for each in operands if getattr(each, "requires_grad", False)]
    if draws_are_private():
        return checkpoint(repeating_private_draws(run), *saved, use_reentrant=False, preserve_rng_state=False)
    return checkpoint(run, *saved, use_reentrant=False)


def make_checkpoints_runnable(module: fx.GraphModule) -> None:
    graph = module.graph
    nodes = graph.find_nodes(op="call_function", target=tag_activation_checkpoint)
    for node in nodes:
        with graph.inserting_before(node):
            runnable = graph.call_function(checkpointed, node.args, node.kwargs)
        node.replace_all_uses_with(runnable, propagate_meta=True)
        graph.erase_node(node)
    if nodes:
        module.recompile()
