"""Scalars and constants follow torch's type promotion."""

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.lowering.batch import check_cases
from tests.compiler.lowering.cases import operands
from tests.support import DTYPES, FLOATS, check, random

NUMBERS = ("True", "3", "-2", "300", "2**40", "0.1", "1e-30", "70000.0")
WITH_NUMBERS = [f"d {operator} {number}" for operator in "+*<" for number in NUMBERS]
OTHERS = ("bool", "uint8", "int32", "int64", "float16", "bfloat16", "float64")
WITH_TENSORS = [
    case.format(f".to(torch.{other})")
    for other in OTHERS
    for case in ("d * y[3].abs(){}", "d + s.abs(){}", "d >= y[3].abs(){}")
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_numbers_and_tensors_of_other_types(device, dtype):
    check_cases(WITH_NUMBERS + WITH_TENSORS, lambda: operands(dtype, device), device, stacked=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_constant_made_from_a_size(device, dtype):
    def scale(x):
        size = torch.tensor(x.size(-1), dtype=torch.float)
        return x * torch.sqrt(size * 3)

    check(scale, lambda: [random((3, 10), dtype, device)], device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_batch_norm_and_relu_mix_no_integer_with_a_float(device, dtype):
    def layer(x, mean, variance, weight, bias):
        return F.batch_norm(x, mean, variance.abs(), weight, bias, eps=1).relu().clamp(min=0, max=6)

    def inputs():
        return [random(shape, dtype, device) for shape in ((1, 8, 5, 5), 8, 8, 8, 8)]

    check(layer, inputs, device, target="sm90" if device == "cpu" else None)
