"""`sort`, `topk` and `histc`. On the CPU, whose ties come otherwise, a model of the CUDA order stands in for eager."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from compiler.ir.aten import OWN_OPS, run_graph
from compiler.ir.device import TARGETS
from compiler.ir.graph import Node, TensorType
from compiler.ir.options import Switches
from compiler.ir.sort_ops import BY_BITS, LEADERS, NETWORK, RANKS, SELECTED, SELECTED_NETWORK, STABLE
from compiler.kernels import registry
from compiler.lowering.ops.sorting import SORTS, order_of
from compiler.lowering.ops.table import refusal
from compiler.passes import sorts
from compiler.passes.builder import Builder
from compiler.verify import orders
from compiler.verify.domains import make_operands
from compiler.verify.orders import modelled_indices, tied_rows
from tests.compiler.kernels.machine_code import build_for, spills
from tests.plans import default_plan, plan_of
from tests.support import DTYPES, Compiled, capture, check

HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
CASES = {
    "top 1 of 5": (5, FLOAT, lambda x: x.topk(1)),
    "top 2 of 8": (8, BFLOAT, lambda x: x.topk(2)),
    "top 3 of 3": (3, DOUBLE, lambda x: x.topk(3)),
    "top 8 of 128": (128, FLOAT, lambda x: x.topk(8)),
    "least 6 of 60": (60, HALF, lambda x: x.topk(6, largest=False)),
    "top 5 of 320, unsorted": (320, HALF, lambda x: x.topk(5, sorted=False)),
    "least 17 of 40": (40, torch.int64, lambda x: x.topk(17, largest=False)),
    "sort 2": (2, torch.uint8, lambda x: x.sort()),
    "sort 11, descending": (11, BFLOAT, lambda x: x.sort(descending=True)),
    "sort 32": (32, torch.int64, lambda x: x.sort()),
    "sort 33": (33, torch.int64, lambda x: x.sort()),
    "stable 19": (19, HALF, lambda x: x.sort(stable=True)),
    "stable 130, descending": (130, FLOAT, lambda x: x.sort(stable=True, descending=True)),
}


def distinct(count, length, dtype):
    return torch.rand(count, length).argsort().to(dtype)


def sort_in(function, x, device="cuda"):
    [sort] = [node for node in capture(function, [x]).graph.moved(device).nodes if node.op in SORTS]
    return sort


def modelled(function, x):
    sort = sort_in(function, x)
    descending = sort.args.get("descending", sort.args.get("largest"))
    indices = modelled_indices(x, sort.args.get("k", x.size(1)), descending, order_of(sort))
    return x.gather(1, indices), indices


def difference(x, ours, theirs):
    """The first row that differs, or None."""
    same = (ours[1] == theirs[1]) & ((ours[0] == theirs[0]) | (ours[0].isnan() & theirs[0].isnan()))
    rows = (~same.all(1)).nonzero()[:, 0].tolist()
    if not rows:
        return None
    row, signs = rows[0], x[rows[0], :40].signbit().int().tolist()
    return f"{len(rows)} rows: {x[row, :40].tolist()}, signs {signs}: {ours[1][row, :40]} for {theirs[1][row, :40]}"


@pytest.fixture
def cuda_order(monkeypatch):
    """Has the CPU plan, and check its kernels, as if torch ordered as it does on a GPU."""

    def along(x, dim, *settings):
        rows = x.movedim(dim, -1)
        return modelled_indices(rows.reshape(-1, x.size(dim)), *settings).view(*rows.shape[:-1], -1).movedim(-1, dim)

    def leaders(x, dim, count, descending, order):
        found = along(x, dim, count, descending, order).short()
        return torch.zeros(x.shape, dtype=torch.int16).slice_scatter(found, dim, 0, count)

    def ranks(x, dim, descending, stable, order):
        return along(x.select(dim - 1, 0), dim - 1, x.size(dim), descending, order).argsort(dim - 1).int()

    def order_on_gpu(sort):
        is_radix = sort.source.dtype.is_floating_point and sort.source.shape[sort.args["dim"]] > 128
        return BY_BITS if is_radix and order_of(sort) == STABLE else order_of(sort)

    monkeypatch.setitem(OWN_OPS, LEADERS, leaders)
    monkeypatch.setitem(OWN_OPS, RANKS, ranks)
    monkeypatch.setattr(sorts, "order_of", order_on_gpu)
    monkeypatch.setattr("compiler.lowering.ops.sorting._LONGEST_MERGE", 128)
    monkeypatch.setattr(orders, "_matches", orders._matches.__wrapped__)


@pytest.mark.parametrize("name", CASES)
def test_kernels_give_the_modelled_order(name, cuda_order):
    length, dtype, function = CASES[name]
    count = 2 if length > 128 else 5
    example = distinct(count, length, dtype)
    # The whole plan is checked against the CPU, whose unsorted result is the GPU's only for a long, sorted row.
    compiled = Compiled(function, [example.sort(descending=True).values if "unsorted" in name else example], "cpu")
    compiled.assert_generated()
    for x in tied_rows(2 * count, length, dtype).chunk(2):
        assert not difference(x, compiled(x), modelled(function, x))


def test_any_dimension_and_layout(cuda_order):
    def function(x):
        repeated = x[0, 0].expand(3, -1)
        return *x.topk(2, 1), *(x * 2).mT.sort(0), *x.sort(stable=True, dim=1), *repeated.topk(3), x[1, 1].argsort()

    check(function, lambda: [torch.randn(3, 18, 5)], "cpu")


def test_the_model_on_known_rows():
    row = torch.tensor([[0.0, -math.nan, -0.0, 1.0, math.nan, 1.0]])
    assert modelled_indices(row, 6, False, STABLE).tolist() == [[0, 2, 3, 5, 1, 4]]
    assert modelled_indices(row, 6, False, BY_BITS).tolist() == [[1, 0, 2, 3, 5, 4]]
    assert modelled_indices(row, 3, False, SELECTED).tolist() == [[0, 2, 3]]
    assert modelled_indices(row, 5, True, SELECTED).tolist() == [[1, 3, 4, 5, 0]]
    for order in (NETWORK, SELECTED_NETWORK):  # Each of the network's five merges exchanges them.
        assert modelled_indices(torch.ones(1, 2), 2, True, order).tolist() == [[1, 0]]


@pytest.mark.parametrize("function", [lambda x: x.topk(3), lambda x: x.sort()], ids=["topk", "sort"])
def test_a_torch_with_another_order_sorts_for_itself(function):
    compiled, tied = Compiled(function, [distinct(5, 20, FLOAT)], "cpu"), tied_rows(5, 20, FLOAT)
    assert "would order ties or NaN otherwise" in compiled.executable.notes[0]
    assert not difference(tied, compiled(tied), function(tied))


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x: x.topk(2), (1, 1025), "only the top 32"),
        (lambda x: x.topk(33), (1, 64), "only the top 32"),
        (lambda x: x.sort(), (8193,), "sorts of this size"),
        (lambda x: x.sort(), (4, 1), "nothing to sort"),
    ],
)
def test_other_sorts_stay_in_aten(function, shape, reason):
    assert {step.spec.kind for step in plan_of(function, [torch.ones(shape)]).steps} == {"aten"}
    assert reason in refusal(sort_in(function, torch.ones(shape)), "cuda")


def test_routing_builds_without_spills_and_can_be_tuned():
    def route(logits):
        weights, experts = logits.softmax(-1).topk(8)
        return weights, *experts.flatten().sort()

    graph = capture(route, [torch.ones(512, 128)]).graph
    for step in default_plan(graph.moved("cuda"), "cuda").steps:
        if step.spec.kind == "reduction":
            default = registry.suggestions(step.spec, TARGETS["sm90"])[0]
            [source] = registry.sources(step.spec, default, TARGETS["sm90"])
            assert source.programs >= 128 and not spills(build_for(source, "sm90"))
    for step in plan_of(route, [torch.ones(8, 16)]).steps:
        assert len(make_operands(step.spec, torch.Generator())) == len(step.spec.graph.inputs)


def histograms(x):
    return x.histc(8, 0, 7), x.histc(60, 0, 59), x.histc(7, -3, 46), x.histc(1, 2, 3)


def test_histograms_at_the_edges_of_their_bins(device):
    def inputs():
        edges = torch.cat([torch.arange(-5.0, 62), torch.arange(9) * 7 / 8, torch.arange(61) * 59 / 60])
        odd = torch.tensor([math.nan, math.inf, -math.inf, 3e38])
        return [torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), odd]).to(device)]

    compiled = check(histograms, inputs, device)
    assert all(map(torch.equal, compiled(*inputs()), histograms(*inputs())))


def test_histograms_of_integers(device):
    x = torch.randint(-5, 70, (20, 30), dtype=torch.int32, device=device)
    if device == "cuda":
        check(histograms, lambda: [x], device)
        return
    graph = capture(histograms, [x.float()]).graph  # The CPU has no such op to trace.
    for node in (*graph.inputs, *graph.nodes):
        node.result = replace(node.type, dtype=torch.int32)
    rewritten = Builder("cpu", Switches(), sorts.SORT_REWRITES).rebuild(graph)
    assert all(map(torch.equal, run_graph(rewritten, [x]), (each.int() for each in histograms(x.float()))))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["topk", "sort"])
def test_the_model_is_eagers_order(kind):
    """No kernel of ours runs. A miss here makes a sort fall back, where one in the next tests may be a kernel's."""
    if kind == "topk":
        sizes = [(64, 2, 1), (64, 8, 2), (64, 60, 4), (64, 128, 8), (64, 33, 31), (5000, 512, 10), (900, 1024, 6)]
    else:
        sizes = [(64, length, length) for length in (2, 7, 16, 32, 33, 128, 129, 1000)] + [(1, 5000, 5000)]
    misses = []
    for dtype, (count, length, k), descending, flag in itertools.product(DTYPES, sizes, (False, True), (False, True)):
        if (dtype == torch.bool and kind == "topk") or (length > 129 and dtype not in (BFLOAT, torch.int64)):
            continue
        rows = tied_rows(4 if length > 129 else 12, length, dtype)
        x = rows.cuda().repeat(count // len(rows) + 1, 1)
        if kind == "topk":
            theirs, order = x.topk(k, 1, descending, flag), SELECTED_NETWORK if flag else SELECTED
        else:
            theirs, order = x.sort(stable=flag, descending=descending), expected_order(rows, flag)
        indices = modelled_indices(rows, k, descending, order)
        if found := difference(rows, (rows.gather(1, indices), indices), [each[: len(rows)].cpu() for each in theirs]):
            misses.append((f"{dtype} {k} of {length}, {descending=}, {order}", found))
    assert not misses, "\n".join([*map(str, misses[:: len(misses) // 4 + 1]), *(name for name, _ in misses[:60])])


def expected_order(x, stable):
    source = Node("input", {}, replace(TensorType.of(x), device="cuda"))
    return order_of(Node("aten.sort.stable", {"self": source, "stable": stable, "dim": 1}, None))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["topk", "sort"])
def test_kernels_give_eagers_order(kind):
    cases = CASES | {
        "top 10 of 512": (512, BFLOAT, lambda x: x.topk(10)),
        "sort 9 flags": (9, torch.bool, lambda x: x.sort()),
        "sort 500": (500, BFLOAT, lambda x: x.sort()),
    }
    cases = {name: case for name, case in cases.items() if (" of " in name) == (kind == "topk")}

    def function(*tensors):
        return [part for (_, _, sort), x in zip(cases.values(), tensors, strict=True) for part in sort(x)]

    example = [distinct(203, length, dtype).cuda() for length, dtype, _ in cases.values()]
    compiled = Compiled(function, example, "cuda")
    inputs = [tied_rows(203, length, dtype).cuda() for length, dtype, _ in cases.values()]
    ours, theirs = compiled(*inputs), function(*inputs)
    found = {
        name: difference(x, ours[2 * place : 2 * place + 2], theirs[2 * place : 2 * place + 2])
        for place, (name, x) in enumerate(zip(cases, inputs, strict=True))
    }
    assert not any(found.values()), "\n".join(f"{name}: {miss}" for name, miss in found.items() if miss)
    compiled.assert_generated()
