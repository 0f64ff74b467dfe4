"""Index expressions, simplified and printed, give what plain integers give."""

import itertools
import operator
import re

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.kernels.emitter import Emitter
from compiler.lowering.index import along, flatten, unflatten
from compiler.lowering.value import Axis

AXES = [Axis("a", 12), Axis("b", 5), Axis("c", 8)]
GRID = dict(zip("abc", np.indices([axis.size for axis in AXES]), strict=True))
DIVISORS = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 16, 24])
LEAVES = st.sampled_from([(along(axis), GRID[axis.name]) for axis in AXES])


def _both(operation, *pairs):
    return tuple(map(operation, *pairs))


def _rejoined(pair, low, high):
    """The digits of a number put together again, as after two reshapes."""
    return _both(lambda x: x % low + x // low % high * low, pair)


def _grown(pairs):
    def with_number(operation, numbers):
        return st.builds(lambda pair, number: _both(operation, pair, (number, number)), pairs, numbers)

    return st.one_of(
        st.builds(_both, st.sampled_from([operator.add, operator.sub]), pairs, pairs),
        with_number(operator.add, st.integers(-30, 30)),
        with_number(operator.mul, st.one_of(DIVISORS, st.integers(-6, 6))),
        with_number(operator.floordiv, DIVISORS),
        with_number(operator.mod, DIVISORS),
        st.builds(_rejoined, pairs, DIVISORS, DIVISORS),
    )


def run_printed(index):
    """With C's division, as in Triton."""
    emitter = Emitter()
    name = emitter.emit(index.value())
    text = "\n".join(line.strip() for line in emitter.lines)
    text = re.sub(r"(\w+) // (\w+)", r"np.trunc(\1 / \2).astype(int)", text)
    names = {"np": np, **GRID}
    exec(re.sub(r"(\w+) % (\w+)", r"np.fmod(\1, \2)", text), names)
    return eval(name, names)


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.recursive(LEAVES, _grown, max_leaves=8))
def test_an_index_equals_plain_arithmetic(pair):
    index, numbers = pair
    assert (run_printed(index) == numbers).all()
    assert index.low <= numbers.min() and numbers.max() <= index.high


def test_splitting_an_index_and_joining_it_leaves_no_division():
    for shape in itertools.product([1, 2, 3, 4, 7], repeat=4):
        element = along(Axis("element", int(np.prod(shape))))
        assert flatten(unflatten(element, shape), shape) == element, shape
