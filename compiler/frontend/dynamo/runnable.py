"""Rewrites a graph of Dynamo's, in place, so that running it gives eager's gradients."""

from torch import fx

from compiler.capture.checkpoint_private import make_checkpoints_runnable
from compiler.frontend.dynamo.custom_functions_private import make_backwards_differentiable


def make_runnable(module: fx.GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            make_checkpoints_runnable(each)
            make_backwards_differentiable(each)
