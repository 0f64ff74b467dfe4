"""The tensors that a graph's kernels read. This is the one place that knows which weights are bound."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from compiler.ir.graph import TensorType
from compiler.ir.layout import ALIGNMENT, allocate, conform
from compiler.runtime.constant_folding import ConstantFolder
from compiler.runtime.launch import Machine
from compiler.support.autocast import NO_AUTOCAST, autocasting
from compiler.support.errors import OutdatedError, ShardedError, UsageError
from compiler.support.memory import release_cached_memory
from compiler.support.torch_private import borrowed, on_storage


class Reader(Protocol):
    def forget_weights(self, are_freed: bool) -> None: ...


@contextlib.contextmanager
def default_modes(device: torch.device) -> Iterator[None]:
    """For making tensors and CUDA graphs that outlive the caller's grad, inference and autocast modes."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.inference_mode(False), torch.no_grad(), autocasting(NO_AUTOCAST), on_device:
        yield


class Inputs:
    """Weights are read in place. Arguments are copied to static tensors, whose addresses a CUDA graph can rely on.

    A parameter's memory is only borrowed, so that moving or dropping a model frees it at once.
    """

    def __init__(
        self, roles: Sequence[tuple[TensorType, str]], tensors: Sequence[Tensor], machine: Machine, frozen: bool
    ) -> None:
        """`roles` has the type and role of each of the graph's inputs."""
        self.device, self.is_frozen = machine.torch_device, frozen
        self.trains = any(role == "gradient" for _, role in roles)
        self.folder = ConstantFolder(machine)
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        """They are told when other weights are bound."""
        self.weights = [place for place, (_, role) in enumerate(roles) if role in ("weight", "state")]
        self.arguments = [place for place, (_, role) in enumerate(roles) if role == "argument"]
        self._types, self._devices = [tensor for tensor, _ in roles], [tensor.device for tensor in tensors]
        self._moved: set[int] = set()
        self.are_resized = False
        """Whether the weights' storages are emptied between the passes of training, to save their memory."""
        # Weights that are mapped from a file are often unaligned, which torch's own kernels do not mind.
        self._alignment = ALIGNMENT if machine.device.is_gpu else 1
        with default_modes(self.device):
            release_cached_memory(self.device)
            self.tensors = [
                conform(tensor, wanted.strides) if role in ("constant", "gradient") else tensor
                for tensor, (wanted, role) in zip(tensors, roles, strict=True)
            ]
        self._bind(tensors, self.arguments)

    def set_constants(self, first: int, tensors: Sequence[Tensor]) -> None:
        """Adds inputs from that position on, or replaces them."""
        self.tensors[first:], self._types[first:] = tensors, map(TensorType.of, tensors)
        self._devices[first:] = (each.device for each in tensors)
        self.key = tuple(tensor.data_ptr() for tensor in self.tensors)

    def are_bound_to(self, tensors: Sequence[Tensor]) -> bool:
        return self.has_weights and self._addresses == [tensors[place].data_ptr() for place in self.weights]

    def follow(self, tensors: Sequence[Tensor]) -> bool:
        """Bind a call's weights, and tell whether any has moved. One that keeps moving is copied in from then on."""
        if self.are_bound_to(tensors):
            if self._moved and not self.trains:
                self._moved = set()
            return False
        for place in self.weights:
            wanted, tensor = self._types[place], tensors[place]
            if (tensor.shape, tensor.dtype, tensor.device) != (wanted.shape, wanted.dtype, self._devices[place]):
                raise OutdatedError
        pairs = zip(self.weights, self._addresses, strict=True)
        moved = {place for place, address in pairs if tensors[place].data_ptr() != address}
        if not self.trains:  # In inference, sets of parameters may take turns, each with a CUDA graph of its own.
            moved = {place for place in moved if not isinstance(tensors[place], Parameter)}
        else:
            storages = zip(self.borrowed, self.storages(), strict=False)
            self.are_resized |= any(
                place in moved and tensors[place].untyped_storage() is old for place, old in storages
            )
        restless = set() if self.is_frozen or self.are_resized else moved & self._moved
        self._moved = moved | self._moved if self.trains else moved
        self.weights = [place for place in self.weights if place not in restless]
        self.arguments = [*self.arguments, *restless]
        self._tell_readers(are_freed=False)
        self._bind(tensors, restless)
        return True

    def require_weights(self) -> None:
        if not self.has_weights:
            raise UsageError("The model's weights have been moved or replaced. Call it once as it is now.")
        lent = zip(self.borrowed.values(), self.storages(), strict=True)
        if any(tensor.untyped_storage().data_ptr() != storage.data_ptr() for tensor, storage in lent):
            raise ShardedError(
                "The model's weights have left their memory. Call it once, or use it before it is sharded."
            )

    def copies(self, count: int) -> list[Tensor]:
        """The first `count`, for a trial: the weights, and copies of a recent call's arguments on their own devices.

        They keep their memory alive, since a trial may outlast the model.
        """
        lent = dict(zip(self.borrowed, self.storages(), strict=False))
        self.require_weights()
        with default_modes(self.device):
            owned = {place: on_storage(self.tensors[place], storage) for place, storage in lent.items()}
            return [
                tensor.to(self._devices[place], copy=True)
                if place in self.copied
                else owned.get(place, tensor.detach())
                for place, tensor in enumerate(self.tensors[:count])
            ]

    def copies_among(self, tensors: Sequence[Tensor], overwritten: Sequence[int]) -> dict[int, Tensor]:
        """A check or a timing brings copies of what a plan overwrites. A user's call has none."""
        moved = (place for place in overwritten if tensors[place].data_ptr() != self.key[place])
        return {place: tensors[place] for place in moved if place not in self.copied}

    def without_copying(self, tensors: Sequence[Tensor], overwritten: Sequence[int]) -> list[Tensor]:
        """For a run outside a CUDA graph, which can read a call's arguments where they are."""
        inputs = list(self.tensors)
        for place in (*self.copied, *self.copies_among(tensors, overwritten)):
            inputs[place] = conform(tensors[place].detach().to(inputs[place].device), self._types[place].strides)
        return inputs

    def storages(self) -> list[Any]:
        """Holding these keeps the borrowed memory alive, even after `p.data = other`."""
        return [storage() for storage in self._lent]

    def _bind(self, tensors: Sequence[Tensor], new_arguments: Collection[int]) -> None:
        self._addresses = [tensors[place].data_ptr() for place in self.weights]
        self.copied = list(self.arguments)
        """The inputs that each call copies in."""
        self.borrowed: dict[int, Tensor] = {}
        self._lent: list[weakref.ref[Any]] = []
        on_freed = functools.partial(_call_if_alive, weakref.WeakMethod(self._lose_weights))
        with default_modes(self.device):
            for place in new_arguments:
                self.tensors[place] = allocate(self._types[place], self.device).copy_(tensors[place])
            for place, address in zip(self.weights, self._addresses, strict=True):
                strides = self._types[place].strides
                tensor = self.tensors[place] = conform(tensors[place].detach(), strides, self._alignment)
                if tensor.data_ptr() != address:  # Unaligned, so kernels cannot read it in place.
                    self.copied.append(place)
                elif isinstance(tensors[place], Parameter) and tensor.numel():
                    self.tensors[place] = self.borrowed[place] = borrowed(tensor)
                    self._lent.append(weakref.ref(tensor.untyped_storage(), on_freed))
        self.has_weights = True
        self.key = tuple(tensor.data_ptr() for tensor in self.tensors)
        """A CUDA graph is valid for as long as this is the same."""

    def _lose_weights(self) -> None:
        """A parameter's memory has been freed. So is all that was made of it, until a call brings new weights."""
        self.has_weights, self._lent = False, []
        self._tell_readers(are_freed=True)

    def _tell_readers(self, are_freed: bool) -> None:
        if self.is_frozen:
            self.folder.forget()
        for reader in list(self.readers):
            reader.forget_weights(are_freed)


def _call_if_alive(method: weakref.WeakMethod[Callable[[], None]], storage: object) -> None:
    if found := method():
        found()
