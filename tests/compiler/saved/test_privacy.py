"""A file holds nothing of the request that it was compiled on."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.saved.arguments import Signature
from compiler.saved.privacy import describe_call
from compiler.saved.values import builder, describe
from tests.compiler.saved.support import compiled, description_of, opened

TEXT = "my private words"
MEAN = [0.5, 0.25]


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    field: object


def signature(**arguments):
    return Signature(list(arguments), json.loads(json.dumps(arguments)), [], torch.device("cpu"))


def test_only_weights_are_stored(reloaded, path):
    model, ids = nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 2)).eval(), torch.tensor([list(TEXT.encode())])
    loaded = reloaded(lambda batch, x: model(batch["ids"]) + x, {"ids": ids}, x := torch.randn(2))
    assert_close(opened(path)[1], dict(model.state_dict()), rtol=0, atol=0)
    assert_close(loaded({"ids": ids}, x), model(ids) + x)


@pytest.mark.parametrize(
    ("field", "other"),
    [
        (TEXT, TEXT.encode()),
        (TEXT.encode(), TEXT),
        (f"{TEXT} \udc80", TEXT),
        ([{"deep": (TEXT,)}], [{"deep": ("other",)}]),
        ({TEXT: 1}, {"other": 1}),
        (4111222233334444, 4111222233334445),
        (0.4111222233334444, 0.5),
        ([4111, 2222, 3333, 4444, 5], [4111, 2222, 3333, 4444, 6]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_python_value_is_matched_and_not_stored(field, other, reloaded, path):
    x = torch.randn(2)
    loaded = reloaded(lambda request: request.x + int(request.field == field), Request(x, field))
    assert b"private" not in path.read_bytes()
    assert not any(each in json.dumps(description_of(path)["arguments"]) for each in ("41112222", " 4111]"))
    assert_close(loaded(Request(x, field)), x + 1)
    with pytest.raises(nbtune.NbtuneError, match=r"request\.field.* but this model was saved for"):
        loaded(Request(x, other))


@pytest.mark.parametrize("text", [TEXT, TEXT.encode()])
def test_an_unread_text_may_be_anything_and_a_read_one_must_match(text):
    example = {"note": text, "mode": "sum"}
    described = describe(example, {}, unread=[text])
    assert described[1][0] == [["str", "note"], ["unread", None]] and "sum" not in json.dumps(described)
    for note in ("other", b"other", None, 3):
        assert signature(batch=described).match([{"note": note, "mode": "sum"}], {})[0] == []
    with pytest.raises(nbtune.NbtuneError, match=r"batch\['mode'\] is 'max', but .* for the example's text"):
        signature(batch=described).match([{"note": text, "mode": "max"}], {})
    assert describe(text, {}) != describe(text, {})


def test_a_text_that_the_model_never_reads_is_found_and_may_change(reloaded):
    def plain(batch):
        return batch["x"] * (2 if batch["mode"] == "scale" else 1)

    batch = {"x": torch.randn(2), "mode": "scale", "note": TEXT}
    loaded = reloaded(plain, batch)
    assert_close(loaded(batch | {"note": "another"}), batch["x"] * 2)
    with pytest.raises(nbtune.NbtuneError, match="mode"):
        loaded(batch | {"mode": "keep"})


def test_a_text_that_is_returned_counts_as_read():
    arguments, result = describe_call({"a": TEXT, "b": "note"}, [], [TEXT], [], unread=[TEXT, "note"])
    assert (arguments["a"][0], arguments["b"][0]) == ("digest", "unread") and TEXT not in json.dumps(result)
    assert builder(result, 0)(signature(**arguments).match([TEXT, "other"], {})[1]) == [TEXT]


def test_what_the_result_echoes_is_taken_from_the_call(reloaded, path):
    def function(batch, mode):
        return {**batch, batch["text"]: batch["x"] * (2 if mode == "double" else 3), "label": "fixed", "y": None}

    batch = json.loads(json.dumps({"text": TEXT, "user-id": 4111222233})) | {"raw": b"private", "x": torch.ones(2)}
    result = reloaded(function, batch, "double")(batch, "double")
    assert not any(word in path.read_bytes() for word in (b"private", b"4111222233", b"double"))
    assert result.pop(TEXT).tolist() == [2, 2] and result == batch | {"label": "fixed", "y": None}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, text: (x + 1, f"You said: {text}"), "it returns 'You said"),
        (lambda x, text: (x + 1, text.encode().hex()), "it returns '6d79|graph break"),
        (lambda x, text: (x + 1, text.split()), "it returns 'my'"),
        (lambda x, text: (x + 1, list(text)), "it returns 'm'"),
        (lambda x, text: (x + 1, list(text.encode())), r"it returns \[109"),
        (lambda x, text: {text.upper(): x + 1}, "it returns 'MY"),
        (lambda x, text: x[torch.tensor(list(text.encode()))], "makes tensors of Python values"),
        (lambda x, text: x[torch.tensor([len(word) for word in text.split()])], "makes tensors of Python values"),
        (lambda x, text: x[:16] * torch.from_numpy(np.array(list(text.encode())) / 255), "graph break"),
        (lambda x, text: torch.stack([x[ord(letter)] for letter in text]), "makes tensors of Python values"),
        (lambda x, text: (x + 1, "/home/ann/net.pt"), "returns an absolute path"),
    ],
)
def test_what_is_made_from_a_text_is_refused(function, cause, path):
    with pytest.raises(nbtune.NbtuneError, match=cause):
        compiled(function, torch.randn(128), TEXT).save(path)
    assert not list(path.parent.iterdir())


def test_a_list_of_tokens_is_refused_and_fixed_values_are_not(reloaded, path):
    x, mean = torch.randn(2), torch.tensor(MEAN)
    with pytest.raises(nbtune.NbtuneError, match="makes tensors of Python values"):
        compiled(lambda x, ids: x[0] * torch.tensor(ids), x, [101, 7, 9, 4, 102]).save(path)
    assert_close(reloaded(lambda x: x - torch.tensor(MEAN), x)(x), x - mean)
    assert_close(reloaded(lambda x, text: (x - mean) * torch.tensor(2.0), x, TEXT)(x, TEXT), (x - mean) * 2)


def test_a_buffer_that_remembers_the_request_is_refused_until_it_is_reset(path):
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("history", torch.zeros(4, 8, dtype=torch.float64))
            self.register_buffer("positions", torch.arange(8))

        def forward(self, x, positions):
            self.history[1].copy_(x[-1])
            return self.history.sum(0) + self.positions * positions

    model, args = Remembers().eval(), (torch.randn(2, 8), torch.arange(8))
    fast = compiled(model, *args)
    fast(*args)
    with pytest.raises(nbtune.NbtuneError, match="'history' holds a copy of the example"):
        fast.save(path)
    model.history.zero_()
    fast.save(path)
    assert_close(nbtune.load(path, strict=True)(*args), model(*args))


def test_an_assertion_holds_without_its_message_and_a_name_without_its_path(reloaded, path):
    def function(x, text):
        torch._assert_async(x.isfinite().all(), f"bad request: {text}")
        return x + 1

    function.__name__ = "/home/ann/net.py"
    loaded = reloaded(function, torch.ones(2), TEXT)
    assert not any(word in path.read_bytes() for word in (b"private", b"bad request", b"/home"))
    with pytest.raises(RuntimeError, match="An assertion in the saved model failed"):
        loaded(torch.full([2], torch.inf), TEXT)
