"""What the tracer takes, what makes a frozen model stay guarded, and what the user is told."""

import gc
import inspect
import logging
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from compiler.capture.aten_tracing import lower
from compiler.capture.origins import is_users, origin_of
from compiler.frontend.dynamo.capture import MAX_VERSIONS
from tests.compiler.frontend.support import prepared
from tests.models.support import executor_for

pytestmark = pytest.mark.usefixtures("without_gradients")

CALLS = []


def is_guarded(controller):
    return any("Though frozen" in note for note in controller.notes)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.fixture
def graphs(monkeypatch):
    """The ATen graphs that reach the compiler."""
    seen = []

    def lower_and_keep(*arguments):
        lowered = lower(*arguments)
        seen.append([node for node in lowered.graph.graph.nodes if node.op == "call_function"])
        return lowered

    monkeypatch.setattr("compiler.engine.graph_runner.lower", lower_and_keep)
    return seen


def attention_nodes(graph):
    return [node for node in graph if node.target is torch.ops.nbtune.attention.default]


@pytest.mark.parametrize("autocast", [False, True])
def test_attention_arrives_as_one_op_with_eagers_strides(graphs, device, freeze, autocast):
    def model(q, k):
        return functional.scaled_dot_product_attention(q.transpose(1, 2), k, k, is_causal=True, enable_gqa=True)

    q, k = torch.randn(2, 8, 4, 16, device=device), torch.randn(2, 2, 8, 16, device=device)
    with torch.autocast(device, enabled=autocast):
        fast, _ = prepared(model, q, k, freeze=freeze)
        got, want = fast(q, k), model(q, k)
    (node,) = attention_nodes(graphs[0])
    assert (node.meta["val"].stride(), node.meta["val"].dtype) == (want.stride(), want.dtype)
    assert (got.stride(), got.dtype) == (want.stride(), want.dtype)


def test_attention_with_dropout_stays_torchs(graphs):
    prepared(lambda q: functional.scaled_dot_product_attention(q, q, q, dropout_p=0.5), torch.randn(1, 2, 4, 8))
    assert len(graphs) == 1 and not attention_nodes(graphs[0])


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}, {"batch_first": False}], ids=str)
def test_attention_is_found_in_an_encoder_layer(graphs, freeze, options):
    model = nn.TransformerEncoderLayer(16, 2, 32, **{"batch_first": True, **options}).eval()
    x, padding = torch.randn(4, 4, 16), torch.arange(4) > torch.arange(4)[:, None]
    fast, _ = prepared(model, x, None, padding, freeze=freeze)
    assert len(attention_nodes(graphs[0])) == 1
    assert_close(fast(x + 1, None, padding), model(x + 1, None, padding))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(graphs, need_weights):
    model, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 4, 16)
    kwargs = {"attn_mask": torch.ones(4, 4, dtype=torch.bool).triu(1), "need_weights": need_weights}
    fast, _ = prepared(model, x, x, x, kwargs=kwargs)
    assert len(attention_nodes(graphs[0])) == (not need_weights)
    assert_close(fast(x, x, x, **kwargs), model(x, x, x, **kwargs))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_nests_its_input_keeps_eagers_zeros():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 16), torch.arange(4) >= torch.tensor([[2], [4]])
    fast, controller = prepared(model, x, None, padding)
    assert_close(fast(x, None, padding), model(x, None, padding))
    assert "enable_nested_tensor=False" in controller.fallbacks[0].reason


def test_ops_know_their_module_and_line(graphs, freeze):
    class Block(nn.Module):
        def forward(self, x):
            return x.tanh()

    prepared(nn.Sequential(Block(), nn.Sequential(Block())).eval(), torch.ones(2), freeze=freeze)
    origins = [origin_of(node.meta) for node in graphs[0]]
    assert [origin.module for origin in origins] == ["0", "1.0"]
    assert {f"{origin.file}:{origin.line}" for origin in origins} == {line_of(Block.forward, "tanh")}


def test_graph_breaks_are_listed_with_the_line_every_time(freeze, capfd, caplog):
    def model(x):
        y = x * 2
        if y.sum() > 0:
            y = y.sin()
        return y + y.max().item()

    for _ in range(2):
        with caplog.at_level(logging.WARNING):
            _, controller = prepared(model, torch.ones(3), freeze=freeze)
        assert [(found.kind, found.where) for found in controller.fallbacks] == [
            ("graph_break", line_of(model, "if y.sum")),
            ("graph_break", line_of(model, ".item()")),
        ]
        assert "branch" in controller.fallbacks[0].op and "item" in controller.fallbacks[1].op
        assert len(controller.programs) == 3
    assert tuple(capfd.readouterr()) == ("", "")
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_a_break_inside_a_package_of_the_standard_library_names_the_users_line(freeze):
    def model(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sin, x * 2).result()

    x = torch.ones(3)
    fast, controller = prepared(model, x, freeze=freeze)
    assert_close(fast(x), model(x))
    assert controller.fallbacks[0].where == line_of(model, "with Thread")
    assert all(found.where.startswith(__file__) for found in controller.fallbacks)


def test_packages_installed_inside_the_standard_librarys_folder_are_the_users():
    folder = Path(inspect.__file__).parent
    assert is_users(str(folder / "site-packages" / "timm" / "layers.py"))
    assert not is_users(str(folder / "json" / "decoder.py")) and not is_users(inspect.__file__)


@pytest.mark.parametrize("kind", [AssertionError, IndexError, KeyError])
def test_a_fault_inside_the_tracer_is_called_that(monkeypatch, kind):
    def fail(*arguments, **options):
        raise kind

    monkeypatch.setattr("torch._dynamo.symbolic_convert.InstructionTranslator.run", fail)
    fast, controller = prepared(lambda x: x * 2, torch.ones(2))
    assert fast(torch.ones(2)).tolist() == [2, 2]
    assert {found.op for found in controller.fallbacks} == {"Tracing failed"}
    assert f"runs eagerly, as torch's tracer failed on it: {kind.__name__}" in controller.fallbacks[0].reason


def test_like_layers_keep_their_own_weights_after_a_break(freeze):
    class Layer(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return functional.linear(x, self.weight, self.bias).tanh()

    model, x = nn.Sequential(Layer(4, 4), Layer(4, 4), Layer(4, 4)).eval(), torch.randn(2, 4)
    fast, controller = prepared(model, x, freeze=freeze)
    assert len(set(controller.programs)) == 3
    assert_close(fast(x + 1), model(x + 1))


def test_a_value_that_keeps_changing_stops_the_compiling(graphs):
    settings = {"gain": 0}
    fast, controller = prepared(lambda x: x * settings["gain"], torch.ones(2))
    for step in range(3 * MAX_VERSIONS):
        settings["gain"] = step
        assert fast(torch.ones(2)).tolist() == [step, step]
    assert len(graphs) == 1 + MAX_VERSIONS
    assert any("keeps changing" in note for note in controller.notes)


def test_a_recurrent_layer_stays_the_librarys(device, freeze):
    layer, x = nn.LSTM(4, 4).to(device).eval(), torch.randn(3, 2, 4, device=device)
    fast, controller = prepared(lambda x: layer(x * 2)[0].tanh(), x, freeze=freeze)
    assert_close(fast(x), layer(x * 2)[0].tanh())
    assert [found.kind for found in controller.fallbacks] == ["graph_break"] and "Recurrent layer" in str(
        controller.fallbacks
    )


def test_a_higher_order_op_runs_eagerly_and_says_so(freeze):
    x = torch.ones(3)
    fast, controller = prepared(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x, freeze=freeze)
    assert_close((fast(x), fast(-x)), (x.sin(), x.cos()))
    assert [found.kind for found in controller.fallbacks] == ["unsupported"]


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1


def recording(x):
    CALLS.append(x + 1)
    return x * 2


def test_a_frozen_model_keeps_its_side_effects(capsys):
    CALLS.clear()
    counting, x = Counting().eval(), torch.ones(2)
    models = [counting, recording, lambda x: print("hello") or x + 1, lambda x: x + random.random()]
    compiled = [prepared(model, x, freeze=True) for model in models]
    assert (counting.calls, CALLS, capsys.readouterr().out) == (0, [], "")
    results = [[fast(x) for fast, _ in compiled] for _ in range(2)]
    assert (counting.calls, len(CALLS), capsys.readouterr().out) == (2, 2, "hello\nhello\n")
    assert not torch.equal(results[0][3], results[1][3])
    assert all(controller.programs for _, controller in compiled) and is_guarded(compiled[0][1])


def test_numpy_code_is_not_frozen_into_a_constant():
    fast, _ = prepared(lambda x: torch.from_numpy(x.numpy() * 2) + 1, torch.ones(2), freeze=True)
    assert fast(torch.full((2,), 3.0)).tolist() == [7, 7]


def test_a_frozen_result_is_rebuilt_with_its_shared_parts(runs):
    class Box:
        def __init__(self, items):
            self.first = self.second = items

    fast, controller = prepared(lambda x: Box([x + 1, 0.5, None]), torch.ones(2), freeze=True)
    one, other = fast(torch.ones(2)), fast(torch.zeros(2))
    assert not is_guarded(controller) and len(runs) == 3
    assert type(one) is Box and one.first is one.second and one.first[1:] == [0.5, None]
    assert (one.first[0].tolist(), other.first[0].tolist()) == ([2, 2], [1, 1])


@pytest.mark.parametrize("breaks", [False, True])
def test_running_a_cell_twenty_times_keeps_compiling_and_frees_the_old_models(breaks):
    class Net(nn.Linear):
        def forward(self, x):
            y = functional.linear(x, self.weight)
            if breaks:
                torch._dynamo.graph_break()
            return y.relu()

    before, references = torch._dynamo.config.get_config_copy(), []
    for _ in range(20):
        fast, controller = prepared(Net(2, 2).eval(), torch.ones(2))
        assert len(controller.programs) == 1 + breaks
        references += map(weakref.ref, [fast.weight, controller, *controller.programs])
    del fast, controller
    gc.collect()
    assert [reference() for reference in references if reference() is not None] == []
    assert torch._dynamo.config.get_config_copy() == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32], ids=str)
def test_a_constant_made_from_a_size(device, freeze, dtype):
    def model(x):
        t = torch.tensor(x.size(-1), dtype=torch.float)
        return x * torch.sqrt(t * 3)

    example, x = (torch.randn(2, 4, 7, device=device) * 9).to(dtype)
    fast, controller = prepared(model, example, freeze=freeze, executor=executor_for(device))
    assert_close(fast(x), model(x))
    assert controller.fallbacks == [] and controller.programs[0].executable.triton_kernels == 1
