"""A draw that nothing reads still advances its generator, so that all later numbers are eager's."""

import copy

import pytest
import torch
import transformers
from torch import nn

import nbtune
from compiler.frontend import controller_of
from tests.contract.public.support import close, gradients, unfrozen_only


class LayerDrop(nn.Module):
    """As in wav2vec2, it draws on the CPU for each layer, even where it drops none."""

    def __init__(self, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            torch.rand([])
            x = layer(x).tanh()
        return x


def with_later_draws(call, device):
    torch.manual_seed(1)
    return call(), torch.rand(3), torch.rand(3, device=device)


@pytest.mark.parametrize("depth", [1, 8], ids=["traced-whole", "repeated-layers"])
def test_layerdrop_in_eval_mode(compiled, device, depth):
    model, x = LayerDrop(depth).to(device).eval(), torch.randn(4, 8, device=device)
    state = torch.get_rng_state()
    fast = compiled(model, x)
    assert torch.equal(state, torch.get_rng_state())
    for _ in range(3):
        close(with_later_draws(lambda: fast(x), device), with_later_draws(lambda: model(x), device))
    [program] = controller_of(fast).programs
    assert not fast.report.fallbacks and fast.report.calls["eager"] == 0
    assert program.is_ready == (device == "cuda")


@unfrozen_only
def test_a_later_draw_of_the_same_call(compiled, device):
    def noisy(x):
        torch.rand([])
        torch.randn_like(x)
        return (x + torch.rand_like(x)).tanh()

    fast = compiled(noisy, x := torch.randn(4, 8, device=device))
    for _ in range(3):
        close(with_later_draws(lambda: fast(x), device), with_later_draws(lambda: noisy(x), device))
    assert fast.report.calls["eager"] == 0


@unfrozen_only
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_dropout_of_everything_draws_nothing(compiled, device, with_gradients):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(1.0)).to(device), torch.randn(4, 8, device=device)
    with torch.set_grad_enabled(with_gradients):
        fast = compiled(model, x)
        close(with_later_draws(lambda: fast(x), device), with_later_draws(lambda: model(x), device))
    assert fast.report.calls["eager"] == 0


@unfrozen_only
def test_other_sizes(compiled, device):
    fast = compiled(model := LayerDrop().to(device).eval())
    for x in (torch.randn(rows, 8, device=device) for rows in (3, 5, 7)):
        close(with_later_draws(lambda x=x: fast(x), device), with_later_draws(lambda x=x: model(x), device))
    assert fast.report.calls["eager"] == 0


@unfrozen_only
@pytest.mark.parametrize(("mode", "create_graph"), [("eval", False), ("train", False), ("train", True)])
def test_a_backward_pass_draws_no_more(compiled, device, mode, create_graph):
    model, x = LayerDrop().to(device).train(mode == "train"), torch.randn(4, 8, device=device)

    def gradient(net):
        return torch.autograd.grad(net(x).sin().sum(), model.layers[0].weight, create_graph=create_graph)

    with torch.enable_grad():
        fast = compiled(model, x)
        for _ in range(3):
            close(with_later_draws(lambda: gradient(fast), device), with_later_draws(lambda: gradient(model), device))
    assert fast.report.calls["eager"] == 0


@unfrozen_only
def test_a_whole_step_with_an_unused_dropout(compiled, device):
    def step_of(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            hidden = net(x)
            nn.functional.dropout(hidden)
            loss = nn.functional.dropout(hidden).sin().sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    model, x = LayerDrop().to(device), torch.randn(4, 8, device=device)
    eager = step_of(twin := copy.deepcopy(model))
    with torch.enable_grad():
        fast = compiled(step_of(model))
        for _ in range(3):
            close(with_later_draws(lambda: fast(x), device), with_later_draws(lambda: eager(x), device))
    close(gradients(model), gradients(twin))
    assert fast.report.calls["eager"] == 0


def test_timing_saving_and_loading_draw_nothing(device, tmp_path):
    model, x = LayerDrop().to(device).eval(), torch.randn(4, 8, device=device)
    state = torch.get_rng_state()
    with torch.no_grad():
        nbtune.compile(model, x, freeze=True, strict=True).save(tmp_path / "model.nbt")
        loaded = nbtune.load(tmp_path / "model.nbt", strict=True)
        assert torch.equal(state, torch.get_rng_state())
        for _ in range(3):
            close(with_later_draws(lambda: loaded(x), device), with_later_draws(lambda: model(x), device))


def test_generation_draws_for_its_own_steps_only():
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    model.model.norm = LayerDrop()
    fast, prompt = nbtune.compile(model.eval(), strict=True), torch.randint(20, (1, 4))

    def text(net):
        return with_later_draws(lambda: net.generate(prompt, min_new_tokens=5, max_new_tokens=5), "cpu")

    close(text(fast), text(model))
    assert fast.report.calls == {"compiled": 5, "eager": 0}
