"""A fault in the compiler costs one kernel or one fusion, and the report says which."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import nbtune
from compiler.engine import verifying
from compiler.frontend import controller_of
from compiler.kernels import registry
from compiler.lowering.ops.table import LOWERINGS
from compiler.passes import projections
from compiler.passes.gemm import CONVOLUTION
from compiler.passes.simplify import REWRITES
from compiler.support.errors import KernelError
from tests.models.support import assert_right, executor_for

TANH = "aten.tanh.default"


class Head(nn.Module):
    def forward(self, x):
        return x.tanh()


class Model(nn.Module):
    """Two kernels: a softmax, and a tanh beside it."""

    def __init__(self):
        super().__init__()
        self.head = Head()

    def forward(self, x):
        return x.softmax(-1), self.head(x[0])


WHERE = f"{__file__}:{Head.forward.__code__.co_firstlineno + 1} in head"


@pytest.fixture(autouse=True)
def without_remembered_kernels():
    """Otherwise a fault would miss a kernel of an earlier test, or outlive its own."""
    caches = registry.sources, registry.suggestions, registry._variants
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def lower_tanh_as(monkeypatch, emit):
    monkeypatch.setitem(LOWERINGS, TANH, replace(LOWERINGS[TANH], emit=emit))


def wrong_lowering(monkeypatch):
    lower_tanh_as(monkeypatch, LOWERINGS["aten.sin.default"].emit)
    return "where eager's is"


def raising_lowering(monkeypatch):
    lower_tanh_as(monkeypatch, lambda site: 1 / 0)
    return "ZeroDivisionError"


def edit_tanh_kernel(monkeypatch, old, new):
    sources = registry.sources

    def edited(spec, *rest):
        written = sources(spec, *rest)
        return [replace(one, text=one.text.replace(old, new)) for one in written] if "tanh" in spec.label else written

    monkeypatch.setattr(registry, "sources", edited)


def invalid_source(monkeypatch):
    edit_tanh_kernel(monkeypatch, "tl.load", "tl.no_such_load")
    return "no_such_load"


def unwritten_output(monkeypatch):
    edit_tanh_kernel(monkeypatch, "tl.store", "pass  # tl.store")
    return "NaN"


def compiled(model, device, shape=(4, 16), **options):
    """The model, its drop-in, and an input other than the example."""
    torch.manual_seed(0)
    model, (example, x) = model.eval().to(device), torch.randn(2, *shape, device=device)
    return model, nbtune.compile(model, example, **{"executor": executor_for(device), **options}), x


@pytest.mark.parametrize("inject", [wrong_lowering, raising_lowering, invalid_source, unwritten_output])
def test_a_faulty_kernel_falls_back_alone(inject, device, monkeypatch):
    reason = inject(monkeypatch)
    model, fast, x = compiled(Model(), device)
    assert_right(fast, model, x)
    [fallback] = fast.report.fallbacks
    assert (fallback.kind, fallback.op, fallback.where) == ("failed", "tanh", WHERE)
    assert reason in fallback.reason and f"tanh at {WHERE}" in repr(fast.report)
    assert (fast.report.triton_kernels, fast.report.library_calls) == (1, 1)


def test_strict_raises_a_short_error(freeze, device, monkeypatch):
    reason = wrong_lowering(monkeypatch)
    with pytest.raises(KernelError) as raised:
        compiled(Model(), device, strict=True, freeze=freeze)
    cause, cure = str(raised.value).splitlines()
    assert f"tanh at {WHERE}" in cause and reason in cause and "strict=True" in cure


def test_a_kernel_that_does_not_build_for_the_target_is_listed(monkeypatch):
    reason = invalid_source(monkeypatch)
    model, fast, x = compiled(Model(), "cpu", executor="auto", target="sm75")
    assert_right(fast, model, x)
    [fallback] = fast.report.fallbacks
    assert (fallback.kind, fallback.op, fallback.where) == ("failed", "tanh", WHERE)
    assert "sm75" in fallback.reason and reason in fallback.reason


def test_torchs_own_layers_are_named_by_their_path(freeze, monkeypatch):
    wrong_lowering(monkeypatch)
    _, fast, _ = compiled(nn.Sequential(nn.Identity(), nn.Sequential(nn.Tanh())), "cpu", freeze=freeze)
    assert [fallback.where for fallback in fast.report.fallbacks] == ["module 1.0"]


def test_an_op_with_no_kernel_is_listed_and_is_no_error(freeze, device):
    def determinants(x):
        return torch.linalg.det(x.sin()).cos()

    example, x = torch.randn(2, 64, 3, 3, device=device)
    fast = nbtune.compile(determinants, example, strict=True, freeze=freeze, executor=executor_for(device))
    assert_right(fast, determinants, x)
    [fallback] = fast.report.fallbacks
    assert (fallback.kind, fallback.where) == ("unsupported", f"{__file__}:{determinants.__code__.co_firstlineno + 1}")
    assert "det" in fallback.op and fast.report.triton_kernels == 2


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return (self.query(x) @ self.key(x).mT).relu()


@pytest.fixture
def wrong_merge(monkeypatch):
    """Every kernel is right by itself, but the keys are the queries."""
    part_of = projections._part_of
    monkeypatch.setattr(projections, "_part_of", lambda merged, start: part_of(merged, 0))


@pytest.mark.usefixtures("wrong_merge")
def test_a_wrong_fusion_turns_itself_off(device):
    model, fast, x = compiled(Projections(), device, (16, 16), freeze=True)
    assert_right(fast, model, x)
    [fallback] = fast.report.fallbacks
    assert (fallback.kind, fallback.op) == ("failed", "merge_projections") and "turned off" in fallback.reason
    assert fast.report.disabled == ["merge_projections"] and fast.report.triton_kernels > 0


@pytest.mark.usefixtures("wrong_merge")
def test_a_wrong_fusion_is_an_error_when_strict():
    with pytest.raises(KernelError, match=r"plan as a whole is wrong.*\n.*strict=True"):
        compiled(Projections(), "cpu", freeze=True, strict=True)


def test_a_right_plan_needs_no_references_beside_the_models(monkeypatch):
    graphs, expect = [], verifying.Expectation
    monkeypatch.setattr(verifying, "Expectation", lambda graph, *rest: graphs.append(graph) or expect(graph, *rest))
    _, fast, _ = compiled(Projections(), "cpu", freeze=True, strict=True)
    assert graphs and controller_of(fast).programs[0].planner.graph not in graphs


def test_a_fusion_that_raises_turns_itself_off(monkeypatch):
    monkeypatch.setattr(projections, "_part_of", lambda merged, start: 1 / 0)
    model, fast, x = compiled(Projections(), "cpu", freeze=True)
    assert_right(fast, model, x)
    [fallback] = fast.report.fallbacks
    assert (fallback.kind, fallback.op) == ("failed", "merge_projections") and "ZeroDivisionError" in fallback.reason


def test_a_wrong_rewrite_that_has_no_switch_leaves_its_graph_to_eager(monkeypatch):
    def drop_bias(build, node):
        return node.args["bias"] and build.make(node.op, node.shape, node.dtype, **node.args | {"bias": None})

    monkeypatch.setitem(REWRITES, CONVOLUTION, [drop_bias, *REWRITES[CONVOLUTION]])
    model, fast, x = compiled(nn.Sequential(nn.Conv1d(4, 4, 1)), "cpu", (1, 4, 4))
    assert torch.equal(fast(x), model(x))
    assert [(fallback.kind, fallback.op) for fallback in fast.report.fallbacks] == [("failed", "graph")]
    assert fast.report.mode == "eager"
