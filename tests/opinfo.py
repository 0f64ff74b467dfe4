"""Runs torch's own samples of every op that becomes a kernel: `python -m tests.opinfo --help`.

It is a program of its own because importing the samples freezes torch's backend flags.
"""

import argparse
import collections
import random
import sys
import warnings

import torch
from torch.utils import _pytree as pytree

from compiler.ir.aten import is_random
from compiler.support.errors import UnsupportedGraphError, summarize
from compiler.verify.accuracy import judge
from tests.plans import default_plan
from tests.support import Compiled, capture, expected, problems

_UNREPEATABLE = ("empty", "jiterator", "resize")
_MOST_ELEMENTS = 20_000


def as_function(op, sample):
    """The sample as a function of its tensors."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        filled = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        return [leaf for leaf in pytree.tree_leaves(op(first, *args, **kwargs)) if isinstance(leaf, torch.Tensor)]

    return function, [leaves[place].detach() for place in places]


def run_sample(op, sample, device):
    """`right`, `skipped`, `in ATen` or `near miss`. Raises if it is wrong."""
    function, inputs = as_function(op, sample)
    if any(tensor.layout != torch.strided or tensor.numel() > _MOST_ELEMENTS for tensor in inputs):
        return "skipped"
    try:
        eager, reference = expected(function, [tensor.clone() for tensor in inputs])
        graph = capture(function, inputs).graph
    except Exception:  # Such code runs eagerly.
        return "skipped"
    if any(map(is_random, graph.nodes)):  # These samples seed the generator themselves, outside the graph.
        return "skipped"
    plan = default_plan(graph, device)
    if plan.steps and all(step.spec.kind == "aten" for step in plan.steps):
        return "in ATen"
    compiled = Compiled(function, inputs, device)
    if found := problems(ours := compiled(*inputs), eager, reference):
        # Rounding can break the rule on a few numbers. The check of a whole model then leaves it to eager.
        errors = judge(ours, eager, reference)
        assert all(map(torch.is_floating_point, ours)), found
        assert errors.error <= 8 * errors.eager_error + 16 * max(torch.finfo(out.dtype).eps for out in ours), found
        print(f"NEAR MISS {op.full_name}: {found}", flush=True)
        return "near miss"
    return "near miss" if compiled.executable.notes else "right"


def run_op(op, dtype, options, counts):
    torch.manual_seed(options.seed)
    samples = list(op.sample_inputs(options.device, dtype))
    random.Random(f"{options.seed} {dtype}").shuffle(samples)
    outcomes = []
    for sample in samples[: options.samples]:
        try:
            outcomes.append(run_sample(op, sample, options.device))
        except UnsupportedGraphError:
            outcomes.append("skipped")
        except Exception as error:
            outcomes.append("wrong")
            print(f"WRONG {op.full_name} {dtype}: {summarize(error)}\n  {sample.summary()}", flush=True)
        if len(outcomes) == 2 and {*outcomes} <= {"in ATen", "skipped"}:
            break
    counts.update(outcomes)
    return not {*outcomes} <= {"in ATen", "skipped"}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    parser.add_argument("ops", nargs="*", help="names such as nn.functional.gelu (default: all)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtypes", default="float32,float16,bfloat16,float64,int64,uint8,bool")
    parser.add_argument("--samples", type=int, default=8, help="the most for each op and dtype")
    parser.add_argument("--shard", default="1/1", help="such as 2/8, to share the ops among processes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if not any(word in op.name for word in _UNREPEATABLE)]
    ops = [op for op in ops if not options.ops or op.name in options.ops]
    shard, shards = map(int, options.shard.split("/"))
    counts = collections.Counter()
    for op in ops[shard - 1 :: shards]:
        dtypes = [getattr(torch, name) for name in options.dtypes.split(",")]
        for dtype in (dtype for dtype in dtypes if dtype in op.supported_dtypes(options.device)):
            if not run_op(op, dtype, options, counts):
                break
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return bool(counts["wrong"]) or not counts["right"]


if __name__ == "__main__":
    sys.exit(main())
