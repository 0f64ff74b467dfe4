"""diffusers' own hooks."""

from torch import nn


def offloads_layers(model: nn.Module) -> bool:
    registries = (vars(each).get("_diffusers_hook") for each in model.modules())
    return any(registry.get_hook("group_offloading") is not None for registry in registries if registry)
