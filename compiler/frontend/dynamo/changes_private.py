"""Reads from Dynamo's books which of the user's Python objects a frame changes."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from compiler.capture.fx_graphs import example_value

_MISSING = object()
_CONVERTING = ("to", "type_as", "type", "cuda", "half", "bfloat16", "float", "double")


class Changes:
    """A store that leaves a value as it was, such as a flag that is set and reset, is no change."""

    def __init__(self, output: Any) -> None:
        self._books = books = output.side_effects
        self._real = {node: node.meta["grapharg"].example for node in output.placeholders if "grapharg" in node.meta}
        self._by_fake = {id(example_value(node)): real for node, real in self._real.items()}
        self.objects: list[Any] = [object()] * bool(books.tensor_hooks)
        self.conversions: dict[int, tuple[torch.dtype, torch.device]] = {}
        """By the id of the tensor that is replaced."""
        self.only_fills = not books.tensor_hooks
        """Whether each store is to an attribute or a key that held nothing yet."""
        for item in list(books.keepalive):
            variable = books.id_to_variable.get(id(item))
            is_old = isinstance(
                getattr(variable, "mutation_type", None), AttributeMutationExisting | ValueMutationExisting
            )
            if is_old and books.is_modified(variable) and self._differs(item, variable):
                self.objects.append(item)

    def _differs(self, item: Any, variable: Any) -> bool:
        if isinstance(item, set | list):
            with contextlib.suppress(Exception):
                if all(type(each) in (str, int) for each in item) and variable.as_python_constant() == item:
                    return False
        if (pairs := self._stores(item, variable)) is None:
            self.only_fills = False
            return True
        replaced = [(old, new) for old, new in pairs if old is _MISSING or not self._keeps(old, new)]
        self.only_fills &= all(self._fills(old, new) for old, new in replaced)
        return bool(replaced)

    def _stores(self, item: Any, variable: Any) -> list[tuple[Any, Any]] | None:
        """Each value that is stored, after the one that it replaces. None for any other change."""
        if isinstance(item, set | list):
            return None
        if isinstance(item, dict):
            entries = getattr(variable, "items", None)
            if not isinstance(entries, dict) or not all(key.vt.is_python_constant() for key in entries):
                return None
            stored = {key.vt.as_python_constant(): value for key, value in entries.items()}
            if list(stored)[: len(item)] != list(item):
                return None
            return [(dict.get(item, key, _MISSING), value) for key, value in stored.items()]
        stored = self._books.store_attr_mutations.get(variable)
        attributes = {"cell_contents": item.cell_contents} if _is_full_cell(item) else getattr(item, "__dict__", {})
        return [(attributes.get(name, _MISSING), value) for name, value in stored.items()] if stored else None

    def _fills(self, old: Any, new: Any) -> bool:
        """A tensor of another shape, whose values the graph does not read, only kept the place."""
        if isinstance(old, Tensor) and isinstance(new := new.realize(), variables.TensorVariable):
            is_read = any(real is old and node.users for node, real in self._real.items())
            return not is_read and example_value(new.as_proxy().node).shape != old.shape
        return old is _MISSING or old is None or old is False

    def _keeps(self, old: Any, new: Any) -> bool:
        if type(new) is variables.LazyVariableTracker and not new.is_realized():
            return new.original_value() is old
        new = new.realize()
        if isinstance(old, Tensor) and isinstance(new, variables.TensorVariable):
            node: Any = new.as_proxy().node
            fake = example_value(node)
            if self._by_fake.get(id(fake)) is old:
                return True
            is_converted = node.op == "call_method" and node.target in _CONVERTING and not fake.requires_grad
            if is_converted and self._real.get(node.args[0]) is old and len(node.args[0].users) == 1:
                self.conversions[id(old)] = (fake.dtype, fake.device)
            return False
        if isinstance(new, variables.ConstantVariable):
            return type(new.value) is type(old) and repr(new.value) == repr(old)
        return self._books.id_to_variable.get(id(old)) is new


def _is_full_cell(item: Any) -> bool:
    with contextlib.suppress(ValueError):
        return type(item).__name__ == "cell" and item.cell_contents is not _MISSING
    return False
