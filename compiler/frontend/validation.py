"""Short errors for what cannot be compiled as it was given."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from compiler.frontend.dynamo.effects import Effects
from compiler.frontend.ledger import own_calls
from compiler.frontend.reachable import Reachable
from compiler.ir.serialization import dtype_name
from compiler.support.errors import UsageError, summarize
from compiler.support.quiet import silently
from compiler.support.structure import tensors_in
from compiler.support.writes import EffectError, no_effects


def check_model(model: Any) -> None:
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.ScriptMethod):
        raise UsageError(
            "This model has been through torch.jit.trace or torch.jit.script, which hides its Python code. "
            "Pass the original module."
        )
    if inspect.isclass(model):
        raise UsageError(f"The model is the class {model.__name__}. Pass an instance of it: {model.__name__}(...).")
    if not callable(model):
        raise UsageError(
            f"The model is of type {type(model).__name__}. Pass a torch.nn.Module, a function or a pipeline."
        )


def is_uninitialized(reachable: Reachable) -> bool:
    return any(map(nn.parameter.is_lazy, reachable.tensors))


def check_ready(reachable: Reachable, arguments: Any) -> None:
    if is_uninitialized(reachable):
        raise UsageError("The model has lazy layers with no weights yet. Call it once, then compile it.")
    weights = [tensor for tensor in reachable.tensors if isinstance(tensor, nn.Parameter)]
    if _devices(tensors_in(arguments)) == ["meta"] or _devices(weights) == ["meta"]:
        raise _device_mismatch(weights, arguments) or UsageError(
            "Tensors on the meta device have no values to check an answer with. Move them to a real device."
        )


def error_of(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], effects: Effects
) -> Exception | None:
    """What eager raises on these arguments, if it is known to do so before it has had an effect."""
    try:
        with contextlib.suppress(ValueError):  # A built-in function may have no signature.
            inspect.signature(forward, follow_wrapped=False).bind(*args, **kwargs)
        if effects.raises:
            with silently(), own_calls(), contextlib.suppress(EffectError), no_effects():
                forward(*args, **kwargs)
    except Exception as error:
        return error
    return None


def rejection(error: BaseException, reachable: Reachable, arguments: Any) -> UsageError:
    """Why eager did not take the example."""
    weights = [tensor for tensor in reachable.tensors if isinstance(tensor, nn.Parameter)]
    if isinstance(error, torch.OutOfMemoryError):
        return UsageError("The model ran out of memory on these inputs, uncompiled. Free some, or use a smaller batch.")
    if isinstance(error, RuntimeError) and (mismatch := _device_mismatch(weights, arguments)):
        return mismatch
    tensors = tensors_in(arguments)
    shown = [f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors[:4]]
    described = ", ".join([*shown, "..."] if len(tensors) > 4 else shown) or "no tensors"
    return UsageError(
        f"The model rejects these inputs ({described}): {summarize(error)}\n"
        "Pass what the model is called with: a tensor, a tuple of arguments or a dict of keywords."
    )


def _device_mismatch(weights: Iterable[Tensor], arguments: Any) -> UsageError | None:
    # A CPU tensor with no dimensions is at home on any device.
    inputs = _devices(tensor for tensor in tensors_in(arguments) if tensor.dim() or not tensor.is_cpu)
    homes = _devices(weights)
    if len(homes) == 1 and (strays := [device for device in inputs if device != homes[0]]):
        target = max(homes[0], strays[0], key=lambda device: (device != "meta", device != "cpu"))
        return UsageError(
            f"The model is on {homes[0]} but an input is on {strays[0]}. "
            f"Move the {'inputs' if target == homes[0] else 'model'} with .to({target!r})."
        )
    if not homes and len(inputs) > 1:
        return UsageError(f"The inputs are on different devices, {' and '.join(inputs)}. Move them to one with .to().")
    return None


def _devices(tensors: Iterable[Tensor]) -> list[str]:
    return sorted({str(tensor.device) for tensor in tensors})
