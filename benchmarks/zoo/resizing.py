"""The two further sizes at which a model is tried."""

from __future__ import annotations

import copy
from contextlib import suppress

import torch
from torch import nn

from benchmarks.zoo.specimen import Sizes, Specimen

# The second of each pair is the smaller, so that the first one's bucket can hold it.
_PAIRS = (
    (Sizes(5, 1.8, 1.55, 1.8), Sizes(3, 1.2, 1.3, 1.2)),
    (Sizes(5, 2.0, 1.5, 1.75), Sizes(3, 1.5, 1.25, 1.5)),  # For models that need multiples of a patch or a stride.
    (Sizes(5, 1.8), Sizes(3, 1.2)),
    (Sizes(5), Sizes(3)),
)


def further_sizes(specimen: Specimen) -> tuple[Sizes, ...]:
    """The most varied pair that it takes eagerly. A copy is tried on the CPU, where a bad index breaks nothing."""
    scout = copy.deepcopy(specimen.model)
    nn.Module.to(scout, "cpu", torch.float32)
    for pair in _PAIRS:
        with suppress(Exception):
            for sizes in pair:
                args, kwargs = specimen.inputs("cpu", torch.float32, sizes)
                scout(*args, **kwargs)
            return pair
    return ()
