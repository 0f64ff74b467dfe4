"""Control flow, containers and Python values behave as in eager."""

import dataclasses

import torch
from torch.testing import assert_close


def test_data_dependent_branch(compiled, device):
    """A branch on tensor values, and a number taken by item(), follow the current input."""

    def model(x):
        y = x * 2
        if y.mean() > 0:
            return y + y.max().item()
        return y.abs().sqrt()

    fast = compiled(model, (torch.rand(3, 4, device=device),))
    for sign in (1, 1, -1, 1, -1):
        x = (torch.rand(3, 4, device=device) + 0.1) * sign
        assert_close(fast(x), model(x), rtol=1e-5, atol=1e-5)


def test_data_dependent_shape(compiled, device):
    """Selecting and updating through a boolean mask works for any number of hits, including none."""

    def model(x):
        hits, y = x > 0, x.clone()
        y[hits] += 10
        return y, x[hits] * 2, hits.nonzero()

    fast = compiled(model, (torch.randn(3, 4, device=device),))
    for count in (5, 2, 0, 12):
        x = (count - 0.5 - torch.randperm(12, device=device)).reshape(3, 4)
        assert_close(fast(x), model(x))


def test_keywords_and_dict_order(compiled, device):
    """Keywords and dict entries bind by name in any order, and optional arguments may come and go."""

    def model(x, parts, *, gain, shift=None):
        y = (x - parts["low"]) * gain + 2 * parts["high"]
        return {"y": y if shift is None else y - shift, "rest": [None, (x + 1, "tag")]}

    def t():
        return torch.randn(2, 5, device=device)

    fast = compiled(model, (t(), {"low": t(), "high": t()}), {"gain": t(), "shift": t()})
    for args, kwargs in [
        ((t(), {"low": t(), "high": t()}), {"gain": t(), "shift": t()}),
        ((t(), {"low": t(), "high": t()}), {"shift": t(), "gain": t()}),
        ((t(), {"high": t(), "low": t()}), {"gain": t(), "shift": t()}),
        ((t(),), {"gain": t(), "parts": {"low": t(), "high": t()}}),
    ]:
        got, want = fast(*args, **kwargs), model(*args, **kwargs)
        assert list(got) == ["y", "rest"]
        assert_close(got["y"], want["y"], rtol=1e-5, atol=1e-5)
        assert isinstance(got["rest"], list) and got["rest"][0] is None and got["rest"][1][1] == "tag"
        assert_close(got["rest"][1][0], want["rest"][1][0])


def test_dataclass_in_and_out(compiled, device):
    """Unregistered dataclasses work as argument and result, and topk's result keeps its field names."""

    @dataclasses.dataclass
    class Request:
        scores: torch.Tensor
        keep: int

    @dataclasses.dataclass
    class Reply:
        doubled: torch.Tensor
        best: tuple
        note: object = None

    def model(request):
        return Reply(request.scores * 2, request.scores.topk(request.keep))

    fast = compiled(model, (Request(torch.randn(2, 7, device=device), 2),))
    for keep in (2, 2, 2, 3):
        request = Request(torch.randn(2, 7, device=device), keep)
        got, want = fast(request), model(request)
        assert type(got) is Reply and got.note is None
        assert_close((got.doubled, got.best.values, got.best.indices), (want.doubled, *want.best))


def test_python_scalars_change(compiled, device):
    """Python numbers and flags are not frozen at the example's value, and 2 is not confused with 2.0."""

    def model(x, ceiling, factor, flip):
        y = x.clamp(max=ceiling)
        return -y if flip else y, x.long() * factor

    fast = compiled(model, (torch.randn(4, 6, device=device), 0.5, 2, False))
    for rest in [
        (0.5, 2, False),
        (1.5, 2, False),
        (-0.75, 2, False),
        (0.5, 2.0, False),
        (0.5, 2, False),
        (0.5, 3, True),
    ]:
        x = torch.randn(4, 6, device=device) * 3
        assert_close(fast(x, *rest), model(x, *rest))
