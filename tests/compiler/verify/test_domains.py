"""A kernel that has travelled as JSON can be checked alone, on operands made up for it."""

import json
from types import SimpleNamespace

import pytest
import torch

from compiler.engine.bench import Bench, operand_sets
from compiler.fusion.spec import KernelSpec
from compiler.ir.aten import run_graph
from compiler.kernels import registry
from compiler.verify.domains import make_operands
from tests.compiler.lowering.cases import GEMMS, function_of, operands
from tests.plans import gpu_for, plan_of

CASES = [
    *GEMMS,
    "F.embedding(i + 2, x.t()) * 2",
    "F.embedding(i - 1, x)",
    "F.layer_norm(F.embedding((i != 1).cumsum(1) * (i != 1), x), [20])",
    "x[i[i[0] % 3]]",
    "x.index_copy(1, i[0], y[:, :5])",
    "x.scatter(1, i.view(-1)[:12].view(6, 2), y)",
    "i // (i - 1)",
    "F.batch_norm(image, d[0, :4], d[1, :4]).relu()",
    "F.max_pool2d(image, 3).sqrt()",
    "x.masked_fill(m, -math.inf).softmax(0)",
]


def specs_of(case, device):
    specs = [spec for spec, _ in plan_of(function_of(case), operands(torch.float16, device)).tunable()]
    return [KernelSpec.from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False))) for spec in specs]


@pytest.mark.parametrize("case", CASES)
def test_each_variant_is_right_on_made_up_operands(device, case):
    specs = specs_of(case, device)
    assert specs
    for spec in specs:
        bench = Bench(spec, torch.device(device))
        for candidate in {row.variant: row for row in reversed(registry.suggestions(spec, gpu_for(device)))}.values():
            bench.load(candidate)


def test_made_up_indices_reach_many_rows():
    [spec] = specs_of("F.embedding(i + 2, x.t()) * 2", "cpu")
    [rows] = run_graph(spec.graph, make_operands(spec, torch.Generator().manual_seed(0)))
    assert len(rows.flatten(0, 1).unique(dim=0)) > 3


def test_launches_take_turns_with_equal_copies_of_the_weights(monkeypatch):
    inputs = [torch.randn(16, 64), torch.randn(128, 64)]
    [step] = plan_of(lambda x, weight: (x @ weight.T).relu(), inputs).steps
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=1 << 16))
    rows, weights = zip(*operand_sets(step.spec, [inputs[0], inputs[1].T], torch.device("cuda")), strict=True)
    assert [len({tensor.data_ptr() for tensor in tensors}) for tensors in (rows, weights)] == [1, 3]
    assert all(torch.equal(copy, weights[0]) and copy.stride() == weights[0].stride() for copy in weights)
