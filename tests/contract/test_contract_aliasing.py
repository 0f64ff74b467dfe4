"""Writes and views behave as in eager."""

import torch
from torch import nn
from torch.testing import assert_close


def test_input_mutated_exactly_once(compiled, device):
    """Each call updates a mutated input once; compiling, tuning and warm-up leave the example alone."""

    def model(total, x):
        old = total * 2
        total.add_(x)
        return old + total

    example = torch.randn(4, 9, device=device), torch.randn(4, 9, device=device)
    before = example[0].clone()
    fast = compiled(model, example)
    assert_close(example[0], before, rtol=0, atol=0)
    for _ in range(4):
        mine, x = torch.randn(4, 9, device=device), torch.randn(4, 9, device=device)
        theirs = mine.clone()
        assert_close(fast(mine, x), model(theirs, x))
        assert_close(mine, theirs)


def test_arguments_start_to_alias(compiled, device):
    """A write to one argument shows through another that overlaps it, though the examples were separate."""

    def model(dst, src):
        dst.sub_(3)
        return dst * src

    fast = compiled(model, (torch.randn(8, device=device), torch.randn(8, device=device)))
    for _ in range(3):
        a, b = torch.randn(8, device=device), torch.randn(8, device=device)
        assert_close(fast(a.clone(), b), model(a.clone(), b))
    for start in (4, 0):
        mine = torch.randn(12, device=device)
        theirs = mine.clone()
        assert_close(fast(mine[:8], mine[start : start + 8]), model(theirs[:8], theirs[start : start + 8]))
        assert_close(mine, theirs)


def test_in_place_update_reads_old_values(compiled, device):
    """An in-place update that reads other positions of its target sees the values from before the write."""

    def model(history, square):
        history[2:] = history[:-2].clone()
        square.copy_(square.t() + square.flip(0))
        return history[-1] + 1

    def make():  # more than one kernel block each: a single block loads everything before it stores
        return torch.randn(40, 64, device=device), torch.randn(50, 50, device=device)

    fast = compiled(model, make())
    for _ in range(3):
        mine = make()
        theirs = tuple(t.clone() for t in mine)
        assert_close(fast(*mine), model(*theirs))
        assert_close(mine, theirs)


def test_fresh_outputs_do_not_alias(compiled, device):
    """x * 1, x + 0, clone() and repeated expressions are separate tensors that the caller may overwrite."""

    def model(x):
        return x * 1.0, x + 0, x.clone(), x.cos(), x.cos(), torch.zeros_like(x)

    fast = compiled(model, (torch.randn(3, 4, device=device),))
    for _ in range(3):
        mine = torch.randn(3, 4, device=device)
        theirs = mine.clone()
        got, want = fast(mine), model(theirs)
        for i, (a, b) in enumerate(zip(got, want, strict=True)):
            a.add_(i + 1)
            b.add_(i + 1)
        assert_close(mine, theirs, rtol=0, atol=0)
        assert_close(got, want)


def test_view_outputs_still_alias(compiled, device):
    """An output that is a view of an input, or of another output, stays a view of it."""

    def model(x):
        y = x + 1
        return x[1:, 2], y, y.t()

    fast = compiled(model, (torch.randn(4, 5, device=device),))
    for start in (0, 0, 0, 3):
        mine = torch.randn(24, device=device)
        theirs = mine.clone()
        got, want = fast(mine[start : start + 20].view(4, 5)), model(theirs[start : start + 20].view(4, 5))
        for outputs in (got, want):
            outputs[0].fill_(7)
            outputs[1].neg_()
        assert_close(mine, theirs, rtol=0, atol=0)
        assert_close(got, want)


def test_outputs_survive_later_calls(compiled, device):
    """Results kept from earlier calls are not overwritten, and a result can be fed back as the next input."""
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh()).to(device).eval()
    fast = compiled(model, (torch.randn(3, 6, device=device),))
    inputs = [torch.randn(3, 6, device=device) for _ in range(4)]
    copies = [x.clone() for x in inputs]
    got, want = [fast(x) for x in inputs], [model(x) for x in copies]
    for _ in range(3):
        got.append(fast(got[-1]))
        want.append(model(want[-1]))
    assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert_close(inputs, copies, rtol=0, atol=0)
