"""A bucket's runner as an autograd op."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from compiler.capture import library_attention
from compiler.engine.buckets import Bucket
from compiler.engine.planning import Planner
from compiler.engine.settings import Settings
from compiler.padding import table
from compiler.support.errors import KernelError
from tests.compiler.engine.support import Formula
from tests.compiler.padding.support import Traced
from tests.compiler.padding.training import Trained, check_training, gradients_of, leaves_of, spoil_gradients


@pytest.fixture
def make(device):
    return lambda batch, length: [torch.randn(batch, length, 8, device=device, requires_grad=True)]


def two_heads(self, x):
    hidden = self.norm(self.shared(x))
    return hidden.mean(1), self.other(hidden * 0).sqrt()


def model_of(formula, device):
    layers = {"shared": nn.Linear(8, 8), "norm": nn.LayerNorm(8), "other": nn.Linear(8, 2, bias=False)}
    return Formula(formula, **layers).to(device)


def test_each_backward_pass_has_its_own_sizes_and_an_unused_result_gives_no_nan(make, device, cuda_graphs):
    model = model_of(two_heads, device)
    trained, twin = Trained(model, make, (4, 16), (3, 7)), copy.deepcopy(model)
    calls = [make(*sizes) for sizes in [(3, 7), (4, 16), (2, 9)]]
    waiting = [(trained(*inputs)[:1], twin(*inputs)[:1], inputs) for inputs in calls]
    for ours, eager, inputs in (waiting[number] for number in (0, 2, 1, 0)):
        spoil_gradients(trained.runner.program)
        assert_close(
            gradients_of(ours, leaves_of(model, inputs), retain_graph=True),
            gradients_of(eager, leaves_of(twin, inputs), retain_graph=True),
        )
        assert_close(trained(*calls[2])[0], waiting[2][1][0])


def test_a_write_to_an_input_and_views_of_results(make, device):
    def step(x):
        doubled = x.mul_(2).exp()
        return doubled, doubled[:, 1:].transpose(0, 1)

    trained = Trained(step, lambda *sizes: [make(*sizes)[0].clone()], (4, 16), (3, 7))
    [leaf], outcomes = make(2, 5), []
    for function in (trained, step):
        results = [x := leaf.clone(), *function(x)]
        outcomes.append((results, [each.stride() for each in results], gradients_of(results, [leaf])))
    assert_close(*outcomes)


def test_generated_kernels_under_autocast(make, device):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.25)).to(device)
    executor = "interpreter" if device == "cpu" else "auto"
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        trained = check_training(model, make, (4, 16), (3, 7), executor=executor, rtol=2e-2, atol=2e-2)
    assert trained.runner.program.executable.triton_kernels


def test_the_check_against_eager_sees_padding_that_leaks_behind_dropout(make, monkeypatch):
    monkeypatch.setitem(table.RULES, "aten.mean.dim", lambda padder, node, args: padder.same(node, args))
    with pytest.raises(KernelError, match="differs from eager"):
        Trained(lambda x: F.dropout(x, 0.25).mean(1), make, (4, 16), (3, 7))


def test_attention_with_dropout_is_padded_and_checked_without_gradients_too(make):
    traced = Traced(lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.25), make(3, 7))
    traced.compile(make(4, 16), make(3, 7))
    [x] = make(2, 5)
    [first], [second] = traced(x), traced(x)
    assert traced.runner.verdict.right and first.isfinite().all() and not torch.equal(first, second)


def test_a_gpus_attention_runs_once_in_each_pass_with_a_mask_of_keys_alone(monkeypatch):
    """Autograd cannot trace for a GPU that is not there, so this names the backend."""

    def attend(dropout_p, is_causal, scale, enable_gqa, query, key, value, mask):
        bias = torch.where(mask, 0.0, -torch.inf).expand(*query.shape[:-1], -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p)[0]

    def step(x):
        return F.scaled_dot_product_attention(x, x * 2, x * 3, dropout_p=0.25)

    monkeypatch.setattr(library_attention, "_attend", attend)
    sized = Traced(step, [torch.randn(3, 2, 19, 8, requires_grad=True)], trains=True).sized
    values = tuple(24 if kind == "size" and dim == 2 else (3, 2, 19, 8)[dim] for kind, _, dim in sized.symbols.sources)
    graph = sized.padding(Bucket(values, frozenset([values.index(24)]))).captured.graph
    plan = Planner(graph.moved("cuda"), "cuda", Settings()).plan_for(frozenset())
    steps = [step for step in plan.call_steps if "attention" in step.spec.label]
    assert [step.phase for step in steps] == ["run", "backward"]
    assert steps[0].spec.graph.inputs[3].type.strides == (0, 0, 0, 1)


def test_calls_draw_anew_and_at_the_right_rate(make):
    trained = Trained(lambda x: F.dropout(x, 0.25), make, (16, 64), (13, 50))
    [x] = make(13, 50)
    [first], [second] = trained(x), trained(x)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.02)
    assert_close(torch.autograd.grad(first.sum(), x)[0], (first != 0) / 0.75)
