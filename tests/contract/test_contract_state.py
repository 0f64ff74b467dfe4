"""Weights, attributes, hooks and modes behave as in eager."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

# Freezing is a promise not to change the model from outside.
unfrozen_only = pytest.mark.parametrize("freeze", [False], ids=["guarded"])


@unfrozen_only
def test_buffers_advance_once_per_call(compiled, device):
    """Buffers written in forward move one step per call, none during compilation, and can be reset."""

    class Recorder(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slots", torch.zeros(8, 4))
            self.register_buffer("cursor", torch.zeros(1, dtype=torch.long))

        def forward(self, x):
            self.slots.index_copy_(0, self.cursor % 8, x)
            self.cursor.add_(1)
            return self.slots.sum(0), self.cursor

    model = Recorder().to(device).eval()
    twin = copy.deepcopy(model)
    fast = compiled(model, (torch.randn(1, 4, device=device),))
    for step in range(6):
        if step == 4:
            model.cursor.zero_()
            twin.cursor.zero_()
        x = torch.randn(1, 4, device=device)
        assert_close(fast(x), twin(x))
        assert_close(model.state_dict(), twin.state_dict())


@unfrozen_only
def test_load_state_dict_after_compile(compiled, device):
    """New weights and statistics take effect, copied in or assigned, even where conv and BN were folded."""

    def build():
        net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
        for t in (net[1].weight, net[1].bias, net[1].running_mean, net[1].running_var):
            t.uniform_(0.5, 2)
        return net.to(device).eval()

    model = build()
    twin = copy.deepcopy(model)
    fast = compiled(model, (torch.randn(2, 2, 4, 4, device=device),))
    for assign in (None, False, True):
        if assign is not None:
            twin = build()
            model.load_state_dict(copy.deepcopy(twin.state_dict()), assign=assign)
        for _ in range(3):
            x = torch.randn(2, 2, 4, 4, device=device)
            assert_close(fast(x), twin(x), rtol=1e-4, atol=1e-4)


@unfrozen_only
def test_lora_merge_through_data(compiled, device):
    """Weight edits made through .data, which change neither the Parameter nor its version, take effect."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
            self.gate, self.up = nn.Linear(6, 6), nn.Linear(6, 6)

        def forward(self, x):
            h = self.norm(self.conv(x))
            return self.gate(h).sigmoid() * self.up(h)

    def low_rank(w):
        return (torch.randn(w.shape[0], 2, device=device) @ torch.randn(2, w.shape[1], device=device)).view_as(w) / 4

    model = Block().to(device).eval()
    model.norm.running_var.uniform_(0.5, 2)
    fast = compiled(model, (torch.randn(2, 4, 6, device=device),))
    for edit in ("none", "in place", "new storage"):
        for layer in (model.conv, model.up):
            if edit == "in place":
                layer.weight.data.add_(low_rank(layer.weight))
            elif edit == "new storage":
                layer.weight.data = layer.weight.data + low_rank(layer.weight)
        for _ in range(3):
            x = torch.randn(2, 4, 6, device=device)
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


@unfrozen_only
def test_module_attributes_change(compiled, device):
    """Attaching a submodule, or changing a flag or number that forward reads, takes effect."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.side, self.strength, self.muted = nn.Linear(5, 5), None, 1.0, False

        def forward(self, x):
            y = self.base(x)
            return y if self.side is None or self.muted else y + self.strength * self.side(x)

    model = nn.Sequential(Layer(), nn.Tanh()).to(device).eval()
    fast = compiled(model, (torch.randn(3, 5, device=device),))
    side = nn.Linear(5, 5).to(device).eval()
    for name, value in [("muted", False), ("side", side), ("strength", -0.5), ("muted", True)]:
        setattr(model[0], name, value)
        for _ in range(2):
            x = torch.randn(3, 5, device=device)
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)


def test_hooks_present_at_compile(compiled, device):
    """Hooks on the root and on submodules change the result and have their side effects once per call."""
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)).to(device).eval()
    seen = []
    model.register_forward_hook(lambda module, args, out: out - 2)
    model[2].register_forward_pre_hook(lambda module, args: (args[0] * 3,))
    model[0].register_forward_hook(lambda module, args, out: seen.append(out))
    fast = compiled(model, (torch.randn(2, 4, device=device),))
    for _ in range(3):
        x = torch.randn(2, 4, device=device)
        seen.clear()
        got = fast(x)
        assert len(seen) == 1, f"the recording hook ran {len(seen)} times"
        assert_close(got, model(x), rtol=1e-4, atol=1e-5)
        assert_close(seen[0], seen[1], rtol=1e-4, atol=1e-5)


@unfrozen_only
def test_hooks_added_and_removed_later(compiled, device):
    """A hook registered after the first calls starts to act, and stops when it is removed."""
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).to(device).eval()
    fast = compiled(model, (torch.randn(2, 4, device=device),))

    def check():
        for _ in range(3):
            x = torch.randn(2, 4, device=device)
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)

    check()
    handle = model[1].register_forward_hook(lambda module, args, out: -out)
    check()
    handle.remove()
    check()


@unfrozen_only
def test_train_eval_switch(compiled, device):
    """train() and eval() on the model switch dropout and batch norm, including the running statistics."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3, momentum=0.4)
            self.drop = nn.Dropout(1.0)  # p=1 makes training mode deterministic

        def forward(self, x):
            y = self.norm(self.conv(x))
            return y + self.drop(y)

    model = Net().to(device).eval()
    twin = copy.deepcopy(model)
    fast = compiled(model, (torch.randn(4, 2, 5, device=device),))
    for training in (False, False, False, True, True, False):
        model.train(training)
        twin.train(training)
        x = torch.randn(4, 2, 5, device=device) + 2
        assert_close(fast(x), twin(x), rtol=1e-4, atol=1e-4)
        assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


def test_autocast_at_call_time(compiled, device):
    """The caller's autocast state sets the dtypes, and a region that turns it off stays float32."""
    kind = torch.device(device).type

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.loose, self.strict = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            with torch.autocast(kind, enabled=False):
                exact = self.strict(x)
            return self.loose(x).relu(), exact

    model = Net().to(device).eval()
    fast = compiled(model, (torch.randn(4, 8, device=device),))
    for enabled in (False, True, True, True, False):
        x = torch.randn(4, 8, device=device)
        with torch.autocast(kind, dtype=torch.float16, enabled=enabled):
            got, want = fast(x), model(x)
        tolerance = 1e-2 if enabled else 1e-5
        assert_close(got[0], want[0], rtol=tolerance, atol=tolerance)
        assert_close(got[1], want[1], rtol=1e-5, atol=1e-5)
