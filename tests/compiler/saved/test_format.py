"""The file itself: what it holds, and what a load makes of one that is damaged or made up."""

import functools
import getpass
import hashlib
import json
import operator
import pickle
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.lowering.ops.table import LOWERINGS
from compiler.passes.simplify import REWRITES
from compiler.saved.op_names import ATEN_OPS
from tests.compiler.saved.support import (
    SAMPLE,
    SAMPLE_2,
    SAMPLE_3,
    Sampled,
    compiled,
    description_of,
    edited,
    opened,
    row,
    sample_call,
    set_argument,
)
from tests.models.support import executor_for

LOGITS = [
    [[-0.0759731, -0.2738357, 0.0872805, 0.3643144], [-0.0763417, -0.2706689, 0.0863769, 0.3666587]],
    [[-0.0416448, -0.2516415, 0.1390741, 0.2114380], [-0.0417600, -0.2529778, 0.1438186, 0.2061740]],
]
"""Eager's, from the model that the sample was saved from."""


def assert_answers_as_the_sample(loaded, device="cpu"):
    (args, kwargs), logits = sample_call(device), torch.tensor(LOGITS, device=device)
    result = loaded(*args, **kwargs)
    soft = logits.index_fill(-1, torch.tensor([0], device=device), -torch.inf).softmax(-1)
    assert_close(result["output"].last_hidden_state, logits)
    assert_close((result["pair"].low, result["pair"].high), logits.sort(-1).values.chunk(2, -1))
    assert_close(result["soft"], [soft, soft.diagonal(0, 1, 2)])
    assert_close((result["extra"].mask, result["row"]), (logits > 0, args[0][1, 0, 0]))
    assert (result["extra"].note, result["output"].attentions) == ("hello", None)
    assert result["plain"] == (None, 2, 0.25, True, torch.float16, (2, 2, 4), torch.device(device))
    assert (result["calls"], loaded(*args, **kwargs)["calls"]) == (1, 2)


def test_the_sample_of_format_1_opens_whole(device):
    """Every release must pass this. Never edit the sample: add another beside it."""
    assert hashlib.sha256(SAMPLE.read_bytes()).hexdigest()[:16] == "b902ec75241bc87d"
    loaded = nbtune.load(SAMPLE, device, strict=True, executor=executor_for(device))
    assert_answers_as_the_sample(loaded, device)
    assert loaded.report.triton_kernels > 0


def test_the_sample_of_format_2_opens_whole(device):
    """Every release must pass this. Never edit the sample: add another beside it."""
    assert hashlib.sha256(SAMPLE_2.read_bytes()).hexdigest()[:16] == "aa3648a20e0dfc6b"
    loaded = nbtune.load(SAMPLE_2, device, strict=True, executor=executor_for(device))
    request = {"ids": torch.tensor([[3, 1], [0, 2]], device=device), "user": "ann", "blob": b"\0\xff", "note": "any"}
    options = {"a key": 123456, "sizes": [1, 2, 3, 4, 5.5]}
    for calls in (1, 2):
        result = loaded(request, options)
        assert_close(result["scores"], torch.tensor([[12.5, 4.5], [0.5, 8.5]], device=device))
        assert (result["calls"], result["user"], result["ann"], result["label"]) == (calls, "ann", 123456, "fixed")
    with pytest.raises(nbtune.NbtuneError, match="saved for the example's bytes"):
        loaded(request | {"blob": b"other"}, options)
    assert loaded.report.triton_kernels > 0


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda d: d["inputs"].__setitem__(0, None), "a name is not text"),
        (lambda d: d.update(result=["digest", "text", "0", "1"]), "a value that no argument gives"),
        (lambda d: d["arguments"][1].__setitem__(1, ["digest", "code", "0", "1"]), "describes no value"),
        (lambda d: row(d, "aten.sum.dim_IntList")[2]["tensor"][0].__setitem__(0, 9), "does not give the float32"),
        (lambda d: set_argument(d, "aten.sum.dim_IntList", "dim", [7]), "does not run here"),
    ],
)
def test_a_description_of_format_2_that_does_not_add_up(edit, words, path):
    refused(edited(SAMPLE_2, path, edit), words)


def test_the_sample_of_format_3_opens_whole(device):
    """Every release must pass this. Never edit the sample: add another beside it."""
    assert hashlib.sha256(SAMPLE_3.read_bytes()).hexdigest()[:16] == "ee5789d483ce657a"
    loaded, model = nbtune.load(SAMPLE_3, device, strict=True, executor=executor_for(device)), Sampled().to(device)
    for sizes in [(2, 9), (3, 5), (1, 1), (3, 12)]:
        assert_close(loaded(ids := torch.randint(5, sizes, device=device)), model(ids))
    assert loaded.report.triton_kernels > 0


def with_sizes(*rows):
    """An edit that adds rows to a table of sizes. In them, `...` is the row before."""

    def edit(description):
        table = description["branches"][0]["sizes"]
        for new in [["symbol", 0], *rows]:
            table.append([{"size": len(table) - 1} if each is ... else each for each in new])

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (with_sizes(["eval", 1]), "computed with 'eval'"),
        (with_sizes(["symbol", 9]), "has no source"),
        (with_sizes(["mul", "a", ...]), "not a finite number"),
        (with_sizes(["add", {"size": 999}]), "malformed"),
        (with_sizes(["pow", 9, ...]), "power of a size"),
        (with_sizes(*[["pow", ..., 9]] * 3), "too much to compute"),
        (with_sizes(["round", ..., -(10**9)]), "too much to compute"),
        (with_sizes(*[["max", ..., ...]] * 20), "too much to compute"),
        (with_sizes(*[["abs", ...]] * 99), "too much to compute"),
        (lambda d: d["branches"][0]["symbols"].reverse(), "has no source"),
        (lambda d: d["branches"][0]["traced"].__setitem__(1, 2), "fails its own conditions"),
        (lambda d: d["branches"][0]["graph"]["inputs"][0][2]["tensor"].__setitem__(2, "int32"), "different inputs"),
        (lambda d: d.update(largest=[[2, 2]]), "outside its range"),
        (lambda d: d.update(branches=d["branches"] * 16), "too many graphs"),
    ],
)
def test_a_description_of_format_3_that_does_not_add_up(edit, words, path):
    refused(edited(SAMPLE_3, path, edit), words)


def test_a_file_from_a_gpu_runs_on_the_cpu(path):
    def as_from_a_gpu(description):
        norm = row(description, "aten._native_batch_norm_legit_no_training.default")
        norm[0] = "aten.cudnn_batch_norm.default"
        norm[1][5:] = [["training", False], ["exponential_average_factor", 0.1], ["epsilon", 1e-5]]
        description.update(json.loads(json.dumps(description).replace('"cpu"', '"cuda"')))
        description["tuning"] |= {"arch": "sm90", "disabled": ["epilogue"]}

    loaded = nbtune.load(edited(SAMPLE, path, as_from_a_gpu), "cpu", strict=True)
    assert_answers_as_the_sample(loaded)
    assert loaded.report.config_match == "none"
    assert "saved on cuda" in repr(loaded.report)


def test_the_softmax_that_only_cuda_has_runs_on_the_cpu(path):
    def as_autocast_on_a_gpu(description):
        softmax = description["graph"]["nodes"][-1]
        softmax[1] = [["self", {"node": 0}], ["dim", 0], ["half_to_float", True]]
        description["graph"] |= {"nodes": [softmax], "outputs": [1]}
        description.update(json.loads(json.dumps(description).replace('"cpu"', '"cuda"')))

    x = torch.randn(4).half()
    compiled(lambda x: x.float().softmax(0), x).save(path)
    loaded = nbtune.load(edited(path, path, as_autocast_on_a_gpu), "cpu", strict=True)
    assert_close(loaded(x), x.float().softmax(0))


def test_a_file_is_safetensors_and_json_and_nothing_else(path):
    class Secretive(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()  # A remark.

    model = Secretive(4, 4).eval()
    compiled(model, torch.ones(4), executor="interpreter").save(path)
    (metadata, tensors), data = opened(path), path.read_bytes()
    assert sorted(metadata) == ["nbtune_format", "nbtune_model", "nbtune_sha256"]
    assert metadata["nbtune_format"] == "2"
    assert_close(tensors, dict(model.state_dict()))
    assert len(data) == 8 + int.from_bytes(data[:8], "little") + sum(tensor.nbytes for tensor in tensors.values())
    for text in ("/", ".py", "remark", "super", "tl.", __name__, sys.prefix, f'"{getpass.getuser()}'):
        assert text not in metadata["nbtune_model"]


def test_the_table_has_every_op_that_the_compiler_knows_and_none_that_reach_outside():
    assert {op.split(".")[1] for op in (*LOWERINGS, *REWRITES) if op.startswith("aten.")} <= ATEN_OPS
    assert [name for name in ATEN_OPS if not hasattr(torch.ops.aten, name)] == []
    assert ATEN_OPS.isdisjoint({"from_file", "save", "_print", "set", "as_strided", "_unsafe_index", "resize"})


def refused(path, words):
    with pytest.raises(nbtune.NbtuneError, match=words) as caught:
        nbtune.load(path)
    assert str(path) in str(caught.value)
    assert len(str(caught.value).splitlines()) == 1


def test_a_file_that_is_cut_short_or_has_a_bit_flipped(path):
    data = SAMPLE.read_bytes()
    for length in (0, 7, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        refused(path, "damaged")
    for place in [*range(8), *range(8, len(data), 41), len(data) - 1]:
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        refused(path, "damaged|Upgrade")


def test_a_file_that_is_missing_foreign_or_newer(path):
    with pytest.raises(FileNotFoundError, match="Cannot read"):
        nbtune.load(path)
    refused(path.parent, "not a regular file")
    for write in (torch.save, save_file, lambda tensors, path: path.write_bytes(pickle.dumps(tensors))):
        write({"weight": torch.ones(2)}, path)
        refused(path, "not a saved nbtune model")
    refused(edited(SAMPLE, path, nbtune_format="4"), "has format 4, and this nbtune reads up to 3. Upgrade")


@pytest.mark.parametrize(
    "op",
    [
        "aten.from_file.default",
        "aten.relu_.default",
        "aten.sort.values",
        "aten.relu.op",
        "aten.add.str",
        "os.system",
        1,
    ],
)
def test_an_op_outside_the_table(op, path):
    def rename(description):
        row(description, "aten.gelu.default")[0] = op

    refused(edited(SAMPLE, path, rename), "is not one that a saved model may use")


def places(value, trail=()):
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*trail, key))
    else:
        yield trail


def test_text_is_refused_in_every_field_of_a_range(path, monkeypatch):
    branch = description_of(SAMPLE_3)["branches"][0]
    fields = {name: branch[name] for name in ("graph", "results", "sizes", "symbols", "conditions", "traced")}
    monkeypatch.setattr("compiler.saved.loading.AllSizes", lambda *args: pytest.fail(f"{trail} got through"))
    for trail in {(trail[0], *trail[-2:]): trail for trail in places(fields)}.values():

        def put_text(description, trail=trail):
            functools.reduce(operator.getitem, trail[:-1], description["branches"][0])[trail[-1]] = "1 + 1"

        refused(edited(SAMPLE_3, path, put_text), "Cannot load")


def test_a_range_from_a_gpu_runs_on_the_cpu(path):
    moved = edited(SAMPLE_3, path, lambda d: d.update(json.loads(json.dumps(d).replace('"cpu"', '"cuda"'))))
    assert_close(nbtune.load(moved, "cpu", strict=True)(ids := torch.randint(5, (2, 4))), Sampled()(ids))


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE_2], ids=["1", "2"])
def test_text_is_refused_in_every_field_that_a_kernel_is_made_from(sample, path, monkeypatch):
    description = description_of(sample)
    fields = {name: description[name] for name in ("graph", "inputs", "results", "mutations")}
    kinds = {trail[:6]: trail for trail in places(fields)}
    monkeypatch.setattr("compiler.saved.loading.CheckedRunner", lambda *args: pytest.fail(f"{trail} got through"))
    for trail in kinds.values():

        def put_text(holder, trail=trail):
            for key in trail[:-1]:
                holder = holder[key]
            holder[trail[-1]] = "1 + 1"

        refused(edited(sample, path, put_text), "Cannot load")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda d: row(d, "aten.gelu.default")[2]["tensor"][0].__setitem__(0, 9), "does not give the float32"),
        (lambda d: set_argument(d, "nbtune.strided", "offset", 99), "reaches outside"),
        (lambda d: set_argument(d, "aten.convolution.default", "padding", [1.5, 1]), "cannot take"),
        (lambda d: set_argument(d, "aten.convolution.default", "groups", 7), "does not run here"),
        (lambda d: set_argument(d, "aten.gelu.default", "self", {"node": 999}), "malformed"),
        (lambda d: d["results"][-1][2].__setitem__(2, 95), "reaches outside"),
        (lambda d: d["mutations"][0].__setitem__(0, 0), "cannot change"),
        (lambda d: d["mutations"][0].__setitem__(1, 1), "does not fit"),
        (lambda d: set_argument(d, "aten.split.Tensor", "split_size", 3), "splits otherwise"),
        (lambda d: d["arguments"].pop(0), "no argument gives"),
        (lambda d: d.update(result=["torch", "load"]), "malformed"),
        (lambda d: d.update(result=["class", "os.system"]), "describes no value"),
    ],
)
def test_a_description_that_does_not_add_up(edit, words, path):
    refused(edited(SAMPLE, path, edit), words)


def test_what_another_release_may_add_or_drop_costs_nothing(path):
    def from_another_release(description):
        description["remarks"] = "new"
        description["tuning"] |= {"version": -1, "picks": ["laid out otherwise"]}
        description["disable"].append("retired_option")
        row(description, "aten.addmm.default")[1].pop()  # A parameter that torch gained later.
        row(description, "aten.gelu.default")[1].reverse()

    assert_answers_as_the_sample(nbtune.load(edited(SAMPLE, path, from_another_release), strict=True))
