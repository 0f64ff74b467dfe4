"""The gradients of random programs at random sizes against eager's, with NaN and bad indices in the padding."""

from collections import Counter

import torch

from tests.compiler.padding.graphs import Drawing
from tests.compiler.padding.test_random_graphs import EXAMPLES, check_drawing
from tests.compiler.padding.training import assert_same_step


class WithGradients(Drawing):
    def make_inputs(self, sizes, device):
        return [each.requires_grad_() for each in super().make_inputs(sizes, device)]


def check_gradients(seed, device):
    torch.manual_seed(seed)
    drawing = WithGradients(seed, smooth=True)
    try:
        return check_drawing(drawing, device, assert_same_step, trains=True)
    except Exception as error:
        error.add_note(str(drawing))
        raise


def test_the_gradients_of_random_graphs_match_eager(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    seeds = range(1000, 1000 + EXAMPLES // 3)
    outcomes = Counter(outcome for seed in seeds for outcome in check_gradients(seed, device))
    assert outcomes["padded"] > 2 * len(seeds), outcomes
