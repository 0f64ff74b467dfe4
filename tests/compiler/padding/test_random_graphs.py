"""Random programs at random sizes against eager, with NaN and bad indices in the padding."""

import os
from collections import Counter

import torch

from compiler.engine.buckets import Bucket
from tests.compiler.padding.graphs import Drawing
from tests.compiler.padding.support import Traced, assert_as_eager

EXAMPLES = int(os.environ.get("NBTUNE_TEST_GRAPHS", "6"))


def traced_values(traced, inputs):
    """The symbols' values, or None if the trace does not hold for these inputs."""
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            values = traced.sized.symbols.read(traced.tensors(inputs))
    except RuntimeError:
        return None
    return values if traced.sized.ladder.allows(values) else None


def check_drawing(drawing, device, check=assert_as_eager, executor="auto", trains=False):
    """Says what became of each call. A trace need not hold at all sizes, and an op may refuse a symbol."""
    largest, example, *others = (drawing.make_inputs(sizes, device) for sizes in drawing.calls)
    traced = Traced(drawing.program, example, trains)
    most, least = traced_values(traced, largest), traced_values(traced, example)
    if most is None:
        return ["traced again"]
    if not traced.sized.padding(Bucket(most, frozenset(at for at, value in enumerate(least) if value != most[at]))):
        return ["refused"]
    traced.compile(largest, example, executor)
    outcomes = []
    for inputs in (largest, example, *others):
        values = traced_values(traced, inputs)
        if values is not None and traced.runner.padding.serves(values):
            check(traced, inputs)
            outcomes.append("padded")
        else:
            outcomes.append("another bucket" if values else "traced again")
    return outcomes


def test_random_graphs_match_eager(device):
    outcomes = Counter()
    for seed in range(EXAMPLES):
        torch.manual_seed(seed)
        drawing = Drawing(seed)
        try:
            outcomes.update(check_drawing(drawing, device))
        except Exception as error:
            error.add_note(str(drawing))
            raise
    assert outcomes["padded"] > 2.5 * EXAMPLES, outcomes
