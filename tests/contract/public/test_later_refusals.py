"""Values that eager refuses are refused in a later call too."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.contract.public.support import assert_refused, close


def test_bad_token_id_is_refused(compiled, device):
    """An id past the table's end, or a negative one, is an error, and the next good call is right."""
    model = nn.Sequential(nn.Embedding(10, 4), nn.LayerNorm(4)).to(device).eval()
    good = torch.tensor([[1, 9, 0]], device=device)
    fast = compiled(model, (good,))
    for bad in (10, -1, 2**32 + 1) if device == "cpu" else ():  # On a GPU, eager's error ends the process.
        assert_refused(fast, torch.tensor([[1, bad, 0]]))
    close(fast(good), model(good))


def test_bad_class_label_is_refused(compiled, device):
    """A label that is neither a class nor ignore_index is an error; all labels ignored gives NaN."""

    def model(logits, labels):
        return F.cross_entropy(logits * 2, labels)

    logits = torch.randn(3, 5, device=device)
    fast = compiled(model, (logits, torch.tensor([0, 4, 2], device=device)))
    for bad in (-1, 5) if device == "cpu" else ():
        assert_refused(fast, logits, torch.tensor([0, bad, 2]))
    for labels in ([-100, 1, -100], [-100] * 3):
        labels = torch.tensor(labels, device=device)
        close(fast(logits, labels), model(logits, labels))


def test_assert_on_values_still_fires(compiled, device):
    """An assert about a tensor's values holds on the example, and stops a later call."""

    def model(x):
        assert (x > 0).all(), "positive values only"
        return x.log() + 1

    good = torch.rand(5, device=device) + 1
    fast = compiled(model, (good,))
    close(fast(good), model(good))
    if device == "cpu":
        assert_refused(fast, good - 5)


def test_probabilities_out_of_range_are_refused(compiled, device):
    """binary_cross_entropy, bernoulli and Normal check their arguments in every call."""

    def model(p, target, chance, scale):
        drawn = torch.bernoulli(chance * 1)
        likelihood = torch.distributions.Normal(p, scale, validate_args=True).log_prob(target)
        return F.binary_cross_entropy(p.sigmoid(), target) + drawn.sum() * 0, likelihood

    good = [torch.rand(4, device=device) * 0.8 + 0.1 for _ in range(4)]
    fast = compiled(model, tuple(good))
    close(fast(*good), model(*good))
    for place in (1, 2, 3) if device == "cpu" else ():
        assert_refused(fast, *[-tensor if i == place else tensor for i, tensor in enumerate(good)])


def test_failed_factorization_is_refused(compiled, device):
    """cholesky of a matrix that is not positive definite raises."""

    def model(a):
        return torch.linalg.cholesky(a * 2).diagonal().log().sum()

    good = torch.eye(3, device=device) + 0.1
    fast = compiled(model, (good,), may_run_eagerly=True)
    assert_refused(fast, -good)
    close(fast(good), model(good))


def test_except_branch_is_taken_later(compiled, device):
    """The model's own try/except catches an error that only a later call's values cause."""

    def model(a):
        try:
            factor = torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            factor = torch.linalg.cholesky(a + 2 * torch.eye(3, device=a.device))
        return factor * 2 + 1

    good = torch.eye(3, device=device) + 0.1
    fast = compiled(model, (good,), may_run_eagerly=True)
    for a in (good, -good, good):
        close(fast(a), model(a))
