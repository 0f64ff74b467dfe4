"""The sampler's truncations keep the very tokens that transformers' do, ties included."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from compiler.frontend.decoding.sampler import Top


@pytest.mark.parametrize("count", [None, 1, 5, 50])
@pytest.mark.parametrize("mass", [0.0, 0.31, 0.9])
def test_top_k_and_top_p_on_tied_logits(count, mass):
    torch.manual_seed(0)
    scores = (torch.randn(40, 300) * 2).round() / 2
    wanted = TopKLogitsWarper(count)(None, scores) if count else scores
    # Without `stable`, torch promises no order among ties.
    order = wanted.sort(stable=True).indices
    ordered = wanted.gather(1, order)
    kept = TopPLogitsWarper(mass)(None, ordered.double() + torch.arange(300, dtype=torch.float64) * 1e-12).isfinite()
    assert torch.equal(Top(count, mass)(scores, None).isfinite().gather(1, order), kept)
