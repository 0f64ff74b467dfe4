import pytest
import torch

from compiler.support.errors import UsageError
from notebook_ext.cell import run_cell
from notebook_ext.model_call import RECORDER


@pytest.mark.parametrize(
    "body",
    [
        "net(x)",
        "y = net(x)",
        "y: torch.Tensor = net.forward(x)",
        "with torch.no_grad():\n    y = net(x)",
        "for batch in (x + 1, x):\n    net(batch)",
        "[net(batch) for batch in [x]]",
        "net(*[x]).argmax(1).tolist()",
        "y = net(x)\nprint(y.shape)",
        "torch.softmax(net(x), 1)",
        "nn.MSELoss()(net(x), x)",
        "def same(t):\n    return t\nsame(net(same(x)))",
        "import copy\ny = net(x).detach()\ncopy.copy(y)",
        "nn.Linear(8, 8)(x)\nnet(x)\nnet.load_state_dict(net.state_dict())",
        "net(x)\ndef later():\n    return nn.ReLU()(x)\nlater()",
        "net.eval()(x)",
        "%xmode Plain\nnet(x)",
    ],
)
def test_the_model_and_its_input_are_found(shell, body):
    call, _ = run_cell(shell, body, None)
    assert call.model is shell.user_ns["net"]
    assert len(call.args) == 1 and call.args[0] is shell.user_ns["x"]
    assert call.variable(shell.user_ns) == "net_compiled"
    assert RECORDER not in shell.user_ns


def test_keywords_and_a_function(shell):
    body = "def f(a, index, self):\n    return a * index\nbatch = {'a': x, 'self': None}\ny = f(index=2, **batch)"
    call, _ = run_cell(shell, body, None)
    x = shell.user_ns["x"]
    assert (call.model, call.args, call.kwargs) == (shell.user_ns["f"], (), {"index": 2, "a": x, "self": None})
    assert call.variable(shell.user_ns) == "f_compiled"
    assert torch.equal(shell.user_ns["y"], x * 2)


def test_everything_is_evaluated_once_and_in_order(shell):
    body = """
log = []
def note(value, name):
    log.append(name)
    return value
net.register_forward_hook(lambda *_: log.append("ran"))
note(net, "callee")(note(x, "argument"))
"""
    run_cell(shell, body, None)
    assert shell.user_ns["log"] == ["callee", "argument", "ran"]


def test_a_named_call_wins_over_a_later_one(shell):
    body = "import types\npipe = types.SimpleNamespace(unet=nn.Linear(8, 8))\nnet(pipe.unet(x))"
    call, _ = run_cell(shell, body, "pipe.unet")
    assert call.model is shell.user_ns["pipe"].unet
    assert call.variable(shell.user_ns) == "unet_compiled"


def test_autocast_around_the_call_is_kept(shell):
    call, _ = run_cell(shell, "with torch.autocast('cpu', torch.bfloat16):\n    net(x)", None)
    with call.surroundings():
        assert call.model(*call.args).dtype == torch.bfloat16
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(("mode", "gradients"), [("no_grad", False), ("inference_mode", False), ("enable_grad", True)])
def test_the_gradient_mode_is_kept_since_it_decides_whether_to_compile_for_training(shell, mode, gradients):
    call, _ = run_cell(shell, f"with torch.{mode}():\n    net.train()(x)", None)
    with call.surroundings():
        assert torch.is_grad_enabled() == gradients


def test_the_last_value_is_shown_unless_it_is_the_models_output(shell):
    assert run_cell(shell, "net(x)", None)[1] is None
    assert run_cell(shell, "net(x).shape", None)[1] == (4, 8)


def test_definitions_keep_their_source_and_the_editors_line_numbers(shell):
    body = "\nimport inspect\ndef f(t):\n    return t\nf(x)\ninspect.getsourcelines(f)"
    assert run_cell(shell, body, None)[1] == (["def f(t):\n", "    return t\n"], 4)


@pytest.mark.parametrize(("wanted", "message"), [(None, "calls no model"), ("other", "never calls other")])
def test_a_cell_without_the_call_says_how_to_add_it(shell, wanted, message):
    with pytest.raises(UsageError, match=message):
        run_cell(shell, "y = torch.relu(x)\nprint(y)", wanted)
    assert "y" in shell.user_ns
