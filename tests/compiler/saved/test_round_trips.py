"""A loaded model answers as the model did, whatever it takes, holds and returns."""

import collections
import copy
import dataclasses
import enum

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.frontend import controller_of
from tests.compiler.saved.support import compiled, opened
from tests.models.support import executor_for

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    offset: int = 1
    mask: torch.Tensor | None = None


class Mode(enum.Enum):
    ADD, SUBTRACT = range(2)


def small_net():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8)).eval()


def test_the_present_weights_run_in_generated_kernels(device, freeze, path, cold):
    model, executor = small_net().to(device), executor_for(device)
    fast = nbtune.compile(model, torch.randn(2, 3, 4, 4, device=device), freeze=freeze, strict=True, executor=executor)
    model[1].running_mean.normal_()
    model[4].weight.data = torch.randn(8, 64, device=device)
    fast.save(path)
    x = torch.randn(2, 3, 4, 4, device=device)
    expected = model(x)
    model[4].bias.add_(1)
    for checked in (False, True, False):
        loaded = nbtune.load(path, strict=True, executor=executor)
        assert_close(loaded(x), expected, rtol=1e-4, atol=1e-4)
        report = loaded.report.to_dict()
        assert report["triton_kernels"] > 0
        assert (report["fallbacks"], report["trials"], report["checked"]) == ([], 0, checked)
        cold()


def test_nested_keyword_and_python_arguments(reloaded):
    def function(x, batch, *rest, tables, mode=Mode.ADD, scale=1.0):
        total = x * scale + batch.values + batch.offset + rest[0][1] + tables["a"] * tables[2].high
        return total if mode is Mode.ADD else -total

    def draw():
        x, values, other, a, high = torch.randn(5, 4).clone().unbind()
        return (x, Batch(values), [None, other]), {"tables": {"a": a, 2: Pair(1, high)}, "mode": Mode.SUBTRACT}

    args, kwargs = draw()
    loaded = reloaded(function, *args, **kwargs, scale=2.0)
    args, kwargs = draw()
    assert_close(loaded(*args, scale=2.0, **kwargs), function(*args, **kwargs, scale=2.0))
    without_the_class = (args[0], {"values": args[1].values, "offset": 1}, args[2])
    assert_close(loaded(*without_the_class, scale=2.0, **kwargs), function(*args, **kwargs, scale=2.0))
    with pytest.raises(nbtune.NbtuneError, match=r"mode is <Mode.ADD: 0>, but .* 'Mode.SUBTRACT'"):
        loaded(*args, **kwargs | {"mode": Mode.ADD}, scale=2.0)
    with pytest.raises(nbtune.NbtuneError, match=r"batch.offset is True, but this model was saved for 1"):
        loaded(args[0], Batch(args[1].values, True), args[2], **kwargs, scale=2.0)


def test_results_keep_their_ways_of_access(reloaded):
    def function(x):
        y = x + 1
        return {"pair": Pair(y, 3), "batch": Batch(y * 2), "top": x.max(0), "list": [y, x, x.shape, float("inf")]}

    loaded, x = reloaded(function, torch.randn(3, 4)), torch.randn(3, 4)
    ours, theirs = loaded(x), function(x)
    assert list(ours) == list(theirs)
    assert ours["pair"].low is ours["pair"][0] is ours["list"][0]
    assert ours["list"][1:] == [x, x.shape, float("inf")]
    assert (ours["pair"].high, ours["batch"].offset, ours["batch"].mask) == (3, 1, None)
    assert_close([ours["batch"].values, ours["top"].indices], [theirs["batch"].values, theirs["top"].indices])
    assert loaded(x)["pair"].low.data_ptr() != ours["pair"].low.data_ptr()


def test_a_language_model_with_tied_weights_and_a_cache_in_its_output(reloaded, path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=32, n_layer=1, n_head=2)).eval()
    ids, mask = torch.randint(50, (2, 2, 6)), torch.tensor([[1] * 6, [0, 0] + [1] * 4])
    loaded = reloaded(model, input_ids=ids[0].clone(), attention_mask=torch.ones_like(mask))
    ours, theirs = loaded(ids[1], attention_mask=mask), model(ids[1], attention_mask=mask)
    assert_close(ours.logits, theirs.logits)
    assert ours.logits is ours["logits"] is ours[0] is ours.to_tuple()[0]
    assert (ours.loss, list(ours.keys())) == (None, list(theirs.keys()))
    assert_close(ours.past_key_values.layers[0].keys, theirs.past_key_values.layers[0].keys)
    assert [name for name, tensor in opened(path)[1].items() if tensor.shape == (50, 32)] == ["transformer.wte.weight"]


def test_tensors_of_every_kind(reloaded):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.turned = nn.Parameter(torch.randn(4, 3).t())
            self.register_buffer("gaps", torch.randn(3, 8)[:, 1::2])
            self.register_buffer("mask", torch.rand(4) > 0.5)
            self.narrow, self.scalar = torch.randn(1, 4).bfloat16().expand(3, 4), torch.tensor(1.5)
            self.phases, self.empty = torch.randn(4, dtype=torch.complex128), torch.empty(0, 4)

        def forward(self, x, flag, step):
            y = torch.cat([x * self.turned + self.gaps, self.empty]).where(self.mask & flag, self.scalar * step)
            return y, self.narrow * 2, (self.phases * y).real, self.gaps[1], y + torch.tensor([1.0, 2, 3, 4])

    def draw():
        return torch.randn(3, 8)[:, ::2], torch.rand(3, 4) > 0.5, torch.randint(9, ())

    model = Odd().eval()
    loaded, args = reloaded(model, *draw()), draw()
    assert_close(loaded(*args), model(*args))


def test_buffers_go_on_from_where_they_were_saved(device, path, cold):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device).train()

    def step(x):
        return model(x), model[1].running_mean * model[1].num_batches_tracked

    fast = compiled(step, torch.randn(8, 4, device=device))
    fast(torch.randn(8, 4, device=device))
    before = copy.deepcopy(model.state_dict())
    fast.save(path)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    cold()
    with torch.inference_mode():
        loaded = nbtune.load(path, strict=True)
    for x in torch.randn(3, 8, 4, device=device):
        assert_close(loaded(x), step(x))


def test_writes_and_views_reach_arguments_of_any_strides(device, reloaded):
    def function(x, y):
        x.mul_(2)
        return x[1], y.t()[1:], x + y

    loaded = reloaded(function, *(torch.randn(3, 4, device=device) for _ in "xy"))
    for lay_out in (torch.clone, lambda t: t.t().contiguous().t(), lambda t: t.repeat_interleave(2, 1)[:, 1::2]):
        x, y = torch.randn(2, 3, 4, device=device)
        given = lay_out(x)
        assert_close(loaded(given, lay_out(y)), function(x, y))
        assert_close(given, x)
    with pytest.raises(nbtune.NbtuneError, match="overlaps"):
        loaded(x, x)


def test_autocast_is_part_of_the_file_and_the_callers_modes_are_not(device, path):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Softmax(-1)).to(device).eval(), torch.randn(4, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        fast, expected = compiled(model, x), model(x)
    fast.save(path)
    with torch.autocast(device, torch.float16), torch.enable_grad():
        ours = nbtune.load(path, strict=True)(x.requires_grad_())
    assert not ours.requires_grad
    assert_close(ours, expected, rtol=0.02, atol=0)
    assert_close(nbtune.load(path, "cpu", strict=True)(x.cpu()), expected.cpu(), rtol=0.02, atol=0)


def test_random_ops_draw_as_eager_does_and_loading_draws_nothing(reloaded):
    def function(x):
        return nn.functional.dropout(x, 0.5) + torch.randint(5, x.shape)

    x, state = torch.ones(16), torch.get_rng_state()
    ours = reloaded(function, x)(x)
    torch.set_rng_state(state)
    assert_close(ours, function(x))


def test_a_model_that_runs_eagerly_because_nothing_was_faster(path):
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    fast = compiled(model, x)
    controller_of(fast).prefer_eager("No plan was measurably faster.")
    fast.save(str(path))
    assert_close(nbtune.load(str(path))(input=x), model(x))


def test_a_model_that_was_compiled_for_training_is_saved_in_its_present_mode(path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(8, 4)
    with torch.enable_grad():
        fast = compiled(model, x, freeze=False)
        fast(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        fast.eval().save(path)
    assert_close(nbtune.load(path)(x), model(x))


def test_of_several_shapes_the_example_is_saved_with_a_warning(path):
    fast = nbtune.compile(lambda x: x + 1, freeze=True, compile_after=0, executor="interpreter")
    fast(torch.ones(2)), fast(torch.ones(3))
    with pytest.warns(UserWarning, match="for its example alone") as caught:
        fast.save(path)
    assert caught[0].filename == __file__
    assert repr(nbtune.load(path)) == "<loaded <lambda>(x: float32[2]) on cpu>"


def test_a_models_own_save_keeps_working(path):
    class Own(nn.Linear):
        def save(self, where, note=""):
            return f"own {where}{note}"

    fast = compiled(Own(4, 4).eval(), torch.ones(4))
    assert (fast.save("a.pt"), fast.save("a.nbt", note="!")) == ("own a.pt", "own a.nbt!")
    fast.save(path)
    assert_close(nbtune.load(path)(torch.ones(4)), fast(torch.ones(4)))
    holder = nn.ModuleDict({"save": nn.Identity()})
    assert nbtune.compile(holder).save is holder.save


@pytest.mark.gpu
@pytest.mark.parametrize(("saved_on", "loaded_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_saved_on_one_kind_of_device_and_loaded_on_the_other(saved_on, loaded_on, path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = small_net().to(saved_on), torch.randn(2, 3, 4, 4)
    compiled(model, x.to(saved_on)).save(path)
    loaded = nbtune.load(path, device=loaded_on, strict=True)
    assert_close(loaded(x.to(loaded_on)), model.to(loaded_on)(x.to(loaded_on)), rtol=1e-4, atol=1e-4)
    assert (loaded.report.triton_kernels > 0) == (loaded_on == "cuda")
