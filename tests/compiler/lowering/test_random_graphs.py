"""Random programs against eager: the main test of fusion and storage."""

import json
import os
from random import Random

import torch
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from compiler.fusion.plan import Plan
from tests.compiler.lowering.graphs import Drawing, check_drawing

EXAMPLES = int(os.environ.get("NBTUNE_TEST_GRAPHS", "40"))


def test_random_graphs_match_eager(device):
    launches = []

    @settings(max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    @given(st.integers(0, 2**32))
    def matches(seed):
        torch.manual_seed(seed)
        drawing = Drawing(Random(seed))
        note(str(drawing))
        executable = check_drawing(drawing, device).executable
        launches.append(executable.triton_kernels)
        assert_round_trips(executable.plan)

    matches()
    assert sum(map(bool, launches)) > 0.8 * len(launches)


def assert_round_trips(plan):
    text = json.dumps(plan.to_json(), allow_nan=False)
    copy = Plan.from_json(json.loads(text))
    assert json.dumps(copy.to_json()) == text
    assert [step.spec.signature for step in copy.steps] == [step.spec.signature for step in plan.steps]
