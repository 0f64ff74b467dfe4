"""One-time set-up, idle hooks and logging neither fragment a model nor cost it the frozen path."""

import logging

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.frontend.shortcut import Shortcut
from tests.compiler.frontend.support import prepared

pytestmark = pytest.mark.usefixtures("without_gradients")

LOGGER = logging.getLogger("whole models")


@pytest.fixture
def assert_frozen(monkeypatch):
    """Checks that a model is one graph, and that a call gets past Dynamo's guards."""
    taken, call = [], Shortcut.__call__
    monkeypatch.setattr(Shortcut, "__call__", lambda *args: (taken.append(1), call(*args))[1])

    def check(controller):
        assert [program.settings.freeze for program in controller.programs] == [True]
        assert (controller.fallbacks, controller.notes) == ([], []) and taken

    return check


def test_hooks_that_transformers_installs_at_a_first_call(assert_frozen):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    model, x = ViTModel(ViTConfig(num_hidden_layers=1, **sizes)).eval(), torch.randn(1, 3, 4, 4)
    fast, controller = prepared(model, x, kwargs={"output_hidden_states": True}, freeze=True)
    assert len(controller.programs) == 1
    for fresh in (x + 1, x * 2):
        got, want = (net(fresh, output_hidden_states=True).hidden_states for net in (fast, model))
        assert_close(got, want)
    assert len(want) == 2
    assert_frozen(controller)


class Lazy(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.table, self.masks, self.is_ready = None, {}, False
        self.register_buffer("rows", torch.zeros(0))

    def forward(self, x):
        if not self.is_ready:
            self.table, self.is_ready = torch.arange(4.0).cos(), True
        if len(x) not in self.masks:
            self.masks[len(x)] = torch.ones(len(x), 4).tril()
        if len(self.rows) != len(x):
            self.rows = torch.arange(len(x))[:, None]
        return super().forward(x + self.rows) * self.table * self.masks[len(x)]


def test_caches_that_a_first_call_fills(assert_frozen):
    model, x = Lazy().eval(), torch.randn(2, 4)
    fast, controller = prepared(model, x, freeze=True)
    assert (model.table, model.masks) == (None, {})
    assert_close([fast(x + step) for step in range(4)], [model(x + step) for step in range(4)])
    assert_frozen(controller)


def test_a_store_that_only_looks_like_set_up_is_told():
    class Keeping(nn.Module):
        last = None

        def forward(self, x):
            self.last = x + 1
            return x * 2

    model = Keeping().eval()
    fast, controller = prepared(model, torch.ones(2), freeze=True)
    for step in range(3):
        fast(torch.full((2,), float(step)))
    assert model.last.tolist() == [3, 3] and "changes its own attributes" in controller.notes[0]


def test_hooks_with_no_effect(assert_frozen):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), torch.randn(2, 4)
    for module in (model, model[0]):
        module.register_forward_pre_hook(lambda module, args: None)
        module.register_forward_hook(lambda module, args, result: LOGGER.debug("%s gave %s", module, result))
    fast, controller = prepared(model, x, freeze=True)
    assert_close([fast(x + step) for step in range(3)], [model(x + step) for step in range(3)])
    assert controller.compilation.notes.popitem()[0].startswith("The model is compiled during its first call")
    assert_frozen(controller)


def talking(x):
    LOGGER.warning("a batch of %s in %s", x.shape, x.dtype)
    if LOGGER.isEnabledFor(logging.DEBUG):
        LOGGER.debug("mean %s", x.mean())
    LOGGER.log(logging.INFO, f"{len(x)} rows")
    logging.error("done")
    return torch.linalg.cholesky(x).sin()


def test_each_call_logs_what_eager_does_and_compiling_nothing(device, freeze, caplog):
    def logged(function, x):
        caplog.clear()
        function(x)
        return [(each.name, each.levelno, each.getMessage(), each.pathname, each.lineno) for each in caplog.records]

    x = torch.eye(2, device=device)
    fast = nbtune.compile(talking, x, freeze=freeze, strict=True)
    assert [each for each in caplog.records if each.pathname == __file__] == []
    for level in (logging.WARNING, logging.INFO, logging.ERROR):
        with caplog.at_level(level, LOGGER.name):
            caplog.handler.setLevel(0)
            assert [logged(fast, x), logged(fast, x)] == [logged(talking, x)] * 2
    assert "graph_break" not in [each.kind for each in fast.report.fallbacks]
    assert not any("Though frozen" in note for note in fast.report.notes)
    caplog.clear()
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-x)
    assert len(caplog.records) == 2
    with caplog.at_level(logging.DEBUG, LOGGER.name):
        assert logged(fast, x * 2) == logged(talking, x * 2)
