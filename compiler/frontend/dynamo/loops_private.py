"""Lets Dynamo go on after a graph break within a loop over layers. By itself it leaves the whole function to Python.

Such a loop's iterator becomes a tuple's. Dynamo can hand that to the function that resumes after the break, which
unrolls the rest of the loop, under a guard on how much is left.
"""

from __future__ import annotations

from typing import Any

from torch import nn
from torch._dynamo import variables
from torch._dynamo.bytecode_analysis import JUMP_OPNAMES
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.lists import TupleIteratorVariable

TUPLE_ITERATOR = type(iter(()))

_MOST_STEPS = 256
_STACKS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList)
_STACK_ITERATORS = (nn.Sequential.__iter__, nn.ModuleList.__iter__, nn.ModuleDict.__iter__, nn.ParameterList.__iter__)
_LISTINGS = (nn.Module.children, nn.Module.named_children, nn.ModuleDict.values, nn.ModuleDict.items)
_ADAPTERS = (enumerate, zip, reversed)


class Loops:
    """Those of one frame. A loop is *fixed* if its body cannot change what it goes over, as it could a list of data."""

    def __init__(self) -> None:
        self._fixed: list[Any] = []

    def after_call(self, tx: Any, function: Any, args: list[Any]) -> None:
        is_adapter = any(function is each for each in _ADAPTERS)
        iterables = args[:1] if function is enumerate else args
        if any(function is each for each in _LISTINGS) or (is_adapter and all(map(self._is_fixed, iterables))):
            self._fixed.append(tx.stack[-1])

    def starts_fixed_loop(self, tx: Any) -> bool:
        """Whether the next instructions do."""
        if (place := tx.instruction_pointer) is None:
            return False
        names = [each.opname for each in tx.instructions[place : place + 2]]
        return names == ["GET_ITER", "FOR_ITER"] and self._is_fixed(tx.stack[-1])

    def _is_fixed(self, variable: Any) -> bool:
        variable = variable.realize()
        if isinstance(variable, variables.RangeVariable):
            return (
                variable.is_python_constant() and len(variable.as_python_constant()[: _MOST_STEPS + 1]) <= _MOST_STEPS
            )
        if isinstance(variable, variables.ListVariable):
            return all(isinstance(vars(each.realize()).get("value"), nn.Module) for each in variable.items)
        if isinstance(stack := vars(variable).get("value"), _STACKS):
            return type(stack).__iter__ in _STACK_ITERATORS
        return isinstance(variable, variables.TupleVariable) or any(variable is each for each in self._fixed)


def as_tuple_iterator(tx: Any, iterator: Any) -> Any:
    items: Any = variables.BuiltinVariable(tuple).call_function(tx, [iterator], {})
    return TupleIteratorVariable(list(items.items), mutation_type=ValueMutationNew())


def can_resume(tx: Any) -> bool:
    """Whether each loop round the present instruction goes over a tuple. A `while` could nest resumptions for ever."""
    if "backward" in tx.f_code.co_names:  # Each micro-batch would have the model compiled again.
        return False
    jumps = [each for each in tx.instructions[tx.instruction_pointer :] if each.opname in JUMP_OPNAMES]
    heads = {each.target for each in jumps if each.argval < tx.current_instruction.offset}
    iterators = [each for each in tx.stack if _is_tuple_iterator(each)]
    return all(head.opname == "FOR_ITER" for head in heads) and len(heads) == len(iterators)


def _is_tuple_iterator(variable: Any) -> bool:
    if type(variable) is variables.LazyVariableTracker:
        return type(variable.original_value()) is TUPLE_ITERATOR
    return type(variable) is TupleIteratorVariable
