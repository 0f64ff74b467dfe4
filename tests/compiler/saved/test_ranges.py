"""A model that was compiled with `up_to` is saved for every size up to that call's."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.padding.padder import Padder
from compiler.padding.table import RULES
from compiler.saved.contents import Tuning
from tests.compiler.saved.support import description_of, opened, ranged


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.query, self.key = nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, ids, mask):
        x = self.embed(ids)
        scores = (self.query(x) @ self.key(x).mT).masked_fill(~mask[:, None], -1e4)
        x = scores.softmax(-1) @ x
        return {"mean": x.mean(1), "last": x[:, -1], "first": ids[:, 0]}


def tokens(batch, length, device="cpu"):
    return torch.randint(20, (batch, length), device=device), torch.rand(batch, length, device=device) > 0.3


@pytest.fixture
def reopened(path):
    def run(model, small, largest, **options):
        ranged(model, small, largest).save(path)
        return nbtune.load(path, **{"strict": True, **options})

    return run


def plans_of(loaded):
    return loaded._calls._plans


def test_a_size_that_is_padded_at_each_stage_does_not_keep_a_range_of_batches_from_being_saved(device, reopened):
    class Pyramid(nn.Module):
        def forward(self, x):
            for _ in range(12):
                x = nn.functional.avg_pool1d(nn.functional.pad(x, (0, -x.shape[2] % 3)), 3, 2)
            return x

    model, x = Pyramid().eval(), torch.randn(6, 2, 40, device=device)
    loaded = reopened(model, (x[:2],), (x,))
    for batch in (1, 3, 6):
        assert_close(loaded(x[:batch]), model(x[:batch]))


def test_every_size_is_served_from_one_copy_of_the_weights(device, reopened, path):
    model = Encoder().to(device).eval()
    loaded = reopened(model, tokens(2, 5, device), tokens(3, 9, device))
    for sizes in itertools.product(range(1, 4), range(1, 10)):
        ids, mask = tokens(*sizes, device)
        ours, theirs = loaded(ids, mask=mask), model(ids, mask)
        assert_close(ours, theirs, check_stride=min(sizes) > 1)
    assert_close(opened(path)[1], {name: each.cpu() for name, each in model.state_dict().items()})
    executables = [plan.runner._runner.program.executable for plan in plans_of(loaded).values()]
    assert len(executables) < 10
    assert len({tuple(tensor.data_ptr() for tensor in each.inputs.tensors[:5]) for each in executables}) == 1
    folded = [tensor for each in executables for tensor in each.constants().values() if tensor.numel() >= 256]
    assert len({each.data_ptr() for each in folded}) <= len(folded) / 2 > 0
    report = loaded.report
    assert (report.calls, len(report.events)) == ({"compiled": 27, "eager": 0}, len(executables) - 1)
    assert not report.fallbacks
    assert "for the plan for up to" in repr(report)

    for sizes, words in [
        ((4, 2), r"ids is int64\[4, 2\], .* int64\[1..3, 1..9\]"),
        ((2, 0), "1..9"),
        ((2, 10), "1..9"),
    ]:
        with pytest.raises(nbtune.NbtuneError, match=words):
            loaded(*tokens(*sizes, device))
    with pytest.raises(nbtune.NbtuneError, match=r"shape\[1\] == (ids|mask).shape\[1\]"):
        loaded(tokens(2, 5, device)[0], tokens(2, 6, device)[1])


def by_length(x, other):
    return x.sin() if x.shape[0] > 5 else x.cos() if x.shape[0] % 2 else x.flip(0)


def by_a_size_that_no_op_sees(x, other):
    return x + 1 if other.shape[0] > 3 else x - 1


def by_equality(x, other):
    return x * other if x.shape == other.shape else x.sum() + other


def by_rank(x, other):
    return (x[:, None].squeeze().dim() + x, "long") if len(x) != 7 else [x / math.sqrt(len(x))]


@pytest.mark.parametrize("model", [by_length, by_a_size_that_no_op_sees, by_equality, by_rank])
def test_each_way_that_python_takes_is_saved(model, device, reopened):
    def call(first, second):
        return torch.randn(first, device=device), torch.randn(second, device=device)

    loaded = reopened(model, call(4, 4), call(8, 8))
    for sizes in itertools.product(range(1, 9), (1, 3, 4, 8)):
        ours, theirs = loaded(*(args := call(*sizes))), model(*args)
        assert_close(ours, theirs) if model is not by_rank else assert_close(ours[0], theirs[0])
        assert (type(ours), len(ours)) == (type(theirs), len(theirs))


def writes_to_a_copy_or_a_view(x):
    y = x + 1
    y.t().reshape(-1).mul_(2)
    return y


def asks_for_a_layout(x):
    return x + x.t().is_contiguous()


@pytest.mark.parametrize("model", [writes_to_a_copy_or_a_view, asks_for_a_layout])
def test_a_size_of_1_gets_its_own_trace_where_the_model_can_tell(model, device, reopened):
    loaded = reopened(model, (torch.randn(2, 3, device=device),), (torch.randn(4, 3, device=device),))
    for rows in (1, 3):
        assert_close(loaded(x := torch.randn(rows, 3, device=device)), model(x))


def test_images_of_any_height_and_width(device, reopened):
    def images(batch, height, width):
        return torch.randn(batch, height, width, 3, device=device).permute(0, 3, 1, 2)

    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(inplace=True)).to(device).eval()
    loaded = reopened(model, (images(1, 8, 8),), (images(2, 90, 90),))
    for sizes in [(2, 7, 30), (1, 89, 90), (1, 2, 5), (2, 1, 1)]:
        assert_close(loaded(x := images(*sizes)), model(x))


def test_sizes_that_the_model_refuses_are_refused_by_their_condition(device, reopened):
    def model(x):
        return x.view(x.shape[0] // 4, 4).sum(0)

    loaded = reopened(model, (torch.randn(8, device=device),), (torch.randn(16, device=device),))
    for length in (4, 12):
        assert_close(loaded(x := torch.randn(length, device=device)), model(x))
    with pytest.raises(
        nbtune.NbtuneError, match=r"x is \[10\], but this model was saved for sizes where .*x.shape\[0\]"
    ):
        loaded(torch.randn(10, device=device))


def test_ways_beyond_the_limit_are_left_out_with_a_warning(reopened, monkeypatch):
    monkeypatch.setattr("compiler.saved.range_tracing.MOST_BRANCHES", 2)
    with pytest.warns(UserWarning, match="leaves out some sizes"):
        loaded = reopened(lambda x: sum(x[row] for row in range(len(x))), (torch.ones(2, 1),), (torch.ones(4, 1),))
    assert loaded(torch.ones(2, 1)).item() == 2
    with pytest.raises(nbtune.NbtuneError, match=r"sizes where x.shape\[0\] == \d"):
        loaded(torch.ones(3, 1))


@pytest.mark.parametrize("number", [lambda x, y: len(x) + 1, lambda x, y: y.shape], ids=["sum", "shape"])
def test_a_result_that_holds_a_size_is_refused(number, path):
    fast = ranged(lambda x, y: (x + 1, number(x, y)), (torch.ones(2), torch.ones(3)), (torch.ones(4), torch.ones(5)))
    with pytest.raises(nbtune.NbtuneError, match="number that depends on its arguments' sizes"):
        fast.save(path)
    assert not path.exists()


def test_branches_share_buffers_and_writes_and_views_are_eagers(device, reopened):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones((), device=device))

        def forward(self, x):
            if x.shape[1] > 3:
                self.total += x.mean()
            return x.mul_(2) * self.total.exp() + torch.tensor([[1.0], [2.0]], device=device).sum(), x.t()[1:]

    model = Counting().eval()
    loaded = reopened(model, (torch.rand(1, 2, device=device),), (torch.rand(1, 6, device=device),))
    for length in (3, 5, 2, 6, 3):
        ours = torch.rand(1, 2 * length, device=device)[:, ::2]
        theirs = ours.clone()
        assert_close((loaded(ours), ours), (model(theirs), theirs))


def test_an_op_with_no_rule_gets_exact_plans_and_the_least_recently_used_goes(reopened, monkeypatch):
    monkeypatch.delitem(RULES, "aten.flip.default")
    loaded = reopened(lambda x: x.flip(0), (torch.ones(2),), (torch.ones(8),))
    loaded._calls._settings = replace(loaded._calls._settings, max_plans=2)
    for length in (3, 4, 3, 5, 3, 4):
        assert_close(loaded(x := torch.randn(length)), x.flip(0))
    assert [event.inputs for event in loaded.report.events] == [f"{length} float32" for length in (3, 4, 5, 4)]
    assert len(plans_of(loaded)) == 2
    assert "aten.flip.default cannot be padded" in repr(loaded.report)


def test_padding_that_is_wrong_is_found_and_not_used(path, monkeypatch):
    ranged(lambda x: x.sum(), (torch.ones(2),), (torch.ones(8),)).save(path)
    monkeypatch.setattr(Padder, "masked", lambda self, x, *args: x)
    with pytest.raises(nbtune.NbtuneError, match="is wrong"):
        nbtune.load(path, strict=True)
    loaded = nbtune.load(path)
    assert_close(loaded(x := torch.randn(5)), x.sum())
    assert [(each.kind, each.op) for each in loaded.report.fallbacks] == [("failed", "padding")]


def test_the_picks_of_its_buckets_travel_and_a_second_load_checks_nothing(path):
    model = nn.Linear(16, 16).eval()
    ranged(model, (torch.ones(2, 16),), (torch.ones(8, 16),), executor="interpreter").save(path)
    assert Tuning.from_json(description_of(path)["tuning"]).picks
    for is_checked in (True, False):
        loaded = nbtune.load(path, strict=True, executor="interpreter")
        assert_close(loaded(x := torch.randn(7, 16)), model(x))
        assert (loaded.report.checked, loaded.report.config_match) == (is_checked, "exact")
        assert loaded.report.triton_kernels > 0


def test_a_buffer_that_holds_the_small_example_is_refused(path):
    small = torch.randn(2, 8)
    kept = small.clone()
    with pytest.raises(nbtune.NbtuneError, match="holds a copy of the example"):
        ranged(lambda x: x + kept[0], (small,), (torch.randn(4, 8),)).save(path)
