"""Running the user's model without leaving a trace, while learning what it does besides returning."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from compiler.capture.quiet import muting
from compiler.module.reachable import Changes, Reachable
from compiler.tensors import storage_address
from compiler.torch_private import TorchDispatchMode, pytree, written_by


class Journal(TorchDispatchMode):
    """Copies a tensor that existed before only when it is first written to, so that no model is copied whole."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.saved: dict[Any, tuple[Tensor, Tensor]] = {}
        """The tensors that existed before and were written to, each with its earlier values."""
        self.saw_nested = False
        self._layouts: dict[int, tuple[Tensor, Any]] = {}
        self._fresh: set[int] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            self._fresh.add(storage_address(args[0]))
        operands = _strided_tensors((args, kwargs))
        self.dtypes.update(tensor.dtype for tensor in operands)
        for tensor in _strided_tensors(written_by(func, args, kwargs)):
            if storage_address(tensor) in self._fresh:
                continue
            layout = (tensor.shape, tensor.stride(), tensor.storage_offset())
            if torch.Tag.inplace_view in func.tags:
                self._layouts.setdefault(id(tensor), (tensor, layout))
            elif (place := (storage_address(tensor), tensor.dtype, layout)) not in self.saved:
                self.saved[place] = (tensor.detach(), tensor.clone())
        result = func(*args, **kwargs)
        self.saw_nested |= isinstance(result, Tensor) and result.is_nested
        self._fresh |= set(map(storage_address, _strided_tensors(result))) - set(map(storage_address, operands))
        return result

    @property
    def wrote(self) -> bool:
        return bool(self.saved or self._layouts)

    def undo(self, integers_only: bool = False) -> None:
        with torch.inference_mode():  # It alone may write to every kind of tensor.
            for tensor, layout in self._layouts.values():
                tensor.as_strided_(*layout)
            for tensor, before in reversed(self.saved.values()):
                if not (integers_only and tensor.is_floating_point()):
                    tensor.data.copy_(before)  # Through `data`, or a pending backward pass would object.


def rewinder(changes: Changes, journal: Journal) -> Callable[[], None] | None:
    """Undoes as much of a call as the next would notice: a cache would grow, or a position run past its end."""

    def rewind() -> None:
        changes.undo()
        journal.undo(integers_only=True)

    return rewind if changes or journal.wrote else None


def rewound(call: Callable[[], Any], rewind: Callable[[], None] | None) -> Callable[[], Any]:
    if rewind is None:
        return call

    def call_and_rewind() -> Any:
        result = call()
        rewind()
        return result

    return call_and_rewind


def _strided_tensors(values: Any) -> list[Tensor]:
    plain = [leaf for leaf in pytree.tree_leaves(values) if type(leaf) in (Tensor, torch.nn.Parameter)]
    return [tensor for tensor in plain if tensor.layout == torch.strided and not tensor.is_nested]


class RandomState:
    """Torch's generators for some devices, any that the model holds, Python's and NumPy's."""

    def __init__(self, devices: Sequence[torch.device], generators: Sequence[torch.Generator]) -> None:
        indices = {device.index for device in devices if device.type == "cuda"}
        if torch.cuda.is_initialized():
            indices.add(torch.cuda.current_device())
        self._generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in indices), *generators]
        self._states = [generator.get_state() for generator in self._generators]
        self._python, self._numpy = random.getstate(), numpy.random.get_state()

    def torch_drew(self) -> bool:
        pairs = zip(self._generators, self._states, strict=True)
        return not all(torch.equal(generator.get_state(), state) for generator, state in pairs)

    def python_drew(self) -> bool:
        same_numpy = all(map(numpy.array_equal, numpy.random.get_state(), self._numpy))
        return random.getstate() != self._python or not same_numpy

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)


class Rehearsal:
    """Remembers the state of a model and its arguments, and returns to it after each `run`."""

    def __init__(self, *starts: Any) -> None:
        self.reachable = Reachable(*starts)
        self.journal = Journal()
        self.random = RandomState([tensor.device for tensor in self.reachable.tensors], self.reachable.generators)
        self.changes = Changes([], [])
        """What the last run did to Python objects."""
        self.printed = self.torch_drew = self.python_drew = False

    @property
    def had_python_effects(self) -> bool:
        return bool(self.changes) or self.printed or self.python_drew

    @contextlib.contextmanager
    def run(self, silent: bool = True) -> Iterator[None]:
        """Tensors are put back only if some run, this or an earlier one, wrote to them under the journal."""
        try:
            with torch.no_grad(), contextlib.ExitStack() as stack:
                if silent:
                    stack.enter_context(warnings.catch_warnings(action="ignore"))
                output = stack.enter_context(muting("stdout")) if silent or self.printed else None
                yield
                self.printed |= output is not None and output.was_written
        finally:
            self.changes = self.reachable.changes()
            self.torch_drew, self.python_drew = self.random.torch_drew(), self.random.python_drew()
            self.changes.undo()
            self.journal.undo()
            self.random.restore()
