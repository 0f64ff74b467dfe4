"""What cannot be saved, and calls that a loaded model cannot take."""

import copy
import inspect
import os
import pickle
import random

import pytest
import torch
from torch import nn

import nbtune
from compiler.saved import container
from tests.compiler.saved.support import SAMPLE, compiled, sample_call


def refusal(call, *args, **kwargs):
    with pytest.raises(nbtune.NbtuneError) as caught:
        call(*args, **kwargs)
    assert len(str(caught.value).splitlines()) <= 5
    return str(caught.value)


def branching(x):
    y = x * 2
    if y.sum() > 0:
        return y + 1
    return y - 1


def test_a_graph_break_is_refused_with_its_line(freeze, path):
    message = refusal(compiled(branching, torch.ones(2), freeze=freeze).save, path)
    assert "graph break" in message
    assert f"{__file__}:{inspect.getsourcelines(branching)[1] + 2}" in message
    assert not os.listdir(path.parent)


def test_a_model_that_is_not_compiled_yet(path):
    assert "not compiled yet" in refusal(nbtune.compile(nn.Linear(2, 2)).save, path)


@torch.library.custom_op("saved_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class Changeable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.step, self.seen = nn.Linear(2, 2), torch.relu, []
        self.register_buffer("total", torch.zeros(2))
        self.first = self.total[:1]

    def forward(self, x):
        return self.step(self.layer(x))


def test_what_a_file_cannot_hold_is_refused(path):
    model = Changeable().eval()
    fast = compiled(model, torch.ones(2))
    for step, word in [
        (lambda x: model.seen.append(1) or x, "changes an attribute, a list"),
        (lambda x: print("hello") or x, "prints"),
        (lambda x: x * random.random(), "random numbers"),
        (lambda x: (x, b"bytes"), "type bytes"),
        (lambda x: x[x > 0], "depends on a tensor's values"),
        (lambda x: model.total.add_(x) + model.first, "shares memory"),
        (lambda x: x.view(3), "no longer takes its example"),
        (branching, f"{__file__}:"),
        (twice, "'saved_tests.twice.default' is not one that a saved model may use"),
    ]:
        model.step = step
        assert word in refusal(fast.save, path)
    model.step = torch.relu
    for module, name in ((model.layer, "layer"), (model, "Changeable")):
        with module.register_forward_hook(lambda module, args, result: result * 2):
            assert f"{name} has a hook" in refusal(fast.save, path)
    assert (model.seen, model.total.tolist(), os.listdir(path.parent)) == ([], [0, 0], [])


def test_a_failed_save_loses_nothing(path, monkeypatch):
    fast = compiled(lambda x: x + 1, torch.ones(2))
    assert "Cannot write" in refusal(fast.save, path.parent / "missing" / "net.nbt")
    assert "not a regular file" in refusal(fast.save, path.parent)
    assert "of type int" in refusal(fast.save, 3)
    path.write_bytes(b"old")
    path.chmod(0o640)

    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(container, "save_file", fill_the_disk)
        assert "No space left" in refusal(fast.save, path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])
    link = path.with_name("link.nbt")
    link.symlink_to(path)
    fast.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    loaded = nbtune.load(path)
    path.write_bytes(b"")
    assert loaded(torch.ones(2)).tolist() == [2, 2]


def test_another_call_gets_a_clear_error():
    loaded, ((image,), kwargs) = nbtune.load(SAMPLE), sample_call()
    for args, changes, words in [
        ((image[:1],), {}, "image is float32[1, 3, 4, 4], but this model was saved for float32[2, 3, 4, 4]"),
        ((image.half(),), {}, "image is float16[2, 3, 4, 4], but"),
        ((image.to("meta"),), {}, "image is on meta, but this model takes it on cpu"),
        ((image.to_sparse(),), {}, "not a plain, dense tensor"),
        ((image.numpy(),), {}, "image is of type ndarray"),
        ((image,), {"scale": 2.0}, "scale is 2.0, but this model was saved for 0.5"),
        ((image,), {"extra": {"idz": 1}}, "keys ['idz'], but this model was saved for a dict with the keys ['ids']"),
        ((image,), {"extra": {"ids": None}}, "extra['ids'] is None"),
        ((image,), {"other": 1}, "was given (image, extra, scale, other)"),
        ((), {}, "takes (image: float32[2, 3, 4, 4], "),
        ((image, 1), {}, "extra is given twice"),
    ]:
        assert words in refusal(loaded, *args, **kwargs | changes)
    assert loaded(image, **kwargs)["calls"] == 1


def test_a_tensor_that_the_example_gave_twice_must_be_given_twice(reloaded):
    x, y = torch.ones(2), torch.zeros(2)
    loaded = reloaded(lambda a, b: a + b, x, x)
    assert loaded(y, y).tolist() == [0, 0]
    assert "b must be the same tensor" in refusal(loaded, x, y)


@pytest.mark.parametrize("wanted", ["gpu", "meta", "cuda:99", 1.5])
def test_a_device_that_is_not_there(wanted):
    assert str(wanted) in refusal(nbtune.load, SAMPLE, device=wanted)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_loaded_model_is_loaded_again_and_not_copied(duplicate):
    assert "nbtune.load" in refusal(duplicate, nbtune.load(SAMPLE))
