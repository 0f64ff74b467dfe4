"""Runs many cases as one compiled function."""

import itertools
import warnings

import torch

from tests.compiler.lowering.cases import function_of
from tests.support import Compiled, expected, problems

_PER_KERNEL = 12


def accepted(cases, inputs):
    """The cases that eager runs on these inputs, with their results."""
    results = {}
    for case in cases:
        try:
            with warnings.catch_warnings(action="ignore"):
                results[case] = function_of(case)(*inputs)
        except (RuntimeError, TypeError):
            continue
    return results


def check_cases(cases, make_inputs, device, stacked=False, **settings):
    """`stacked` puts results of one type into one kernel, which is far quicker to build and to interpret."""
    torch.manual_seed(0)
    results = accepted(cases, make_inputs())
    alike = {}
    for case, result in results.items():
        alike.setdefault((result.dtype, result.shape) if stacked else case, []).append(case)
    groups = [row[start : start + _PER_KERNEL] for row in alike.values() for start in range(0, len(row), _PER_KERNEL)]
    names = list(itertools.chain(*groups))
    functions = {case: function_of(case) for case in names}

    def together(*tensors):
        rows = [[functions[case](*tensors) for case in group] for group in groups]
        return [torch.stack(row) if stacked else row[0] for row in rows]

    compiled, inputs = Compiled(together, make_inputs(), device, **settings), make_inputs()
    ours = [part for output in compiled(*inputs) for part in (output if stacked else [output])]
    eager, reference = expected(lambda *tensors: [functions[case](*tensors) for case in names], inputs)
    found = problems(ours, eager, reference, names)
    assert not found, found
    compiled.assert_generated()
    return compiled
