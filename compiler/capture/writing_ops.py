"""Gives a custom op that writes to its arguments a functional twin, which writes to copies and returns them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.ir.graph import TensorType
from compiler.ir.layout import is_dense
from compiler.support.torch_private import pytree, schema_of, written_by

_MOST_COPIED_BYTES = 16 << 20  # Copying more, as of a KV cache, would cost more than a graph break does.
_library = torch.library.Library("on_copies", "FRAGMENT")


def writing_overload(target: Any) -> Any:
    """The overload that a graph's node calls, if that is a custom op that writes. Of several, the first that does."""
    if not str(getattr(target, "__module__", "")).startswith("torch._ops."):
        return None
    overloads = [target] if hasattr(target, "overloadpacket") else [getattr(target, n) for n in target.overloads()]
    writing = (op for op in overloads if op.namespace not in ("aten", "prims") and schema_of(op).is_mutable)
    return next((op for op in writing if not op.has_kernel_for_dispatch_key(torch.DispatchKey.Functionalize)), None)


def objection(target: Any, args: Sequence[Any], kwargs: dict[str, Any], trains: bool) -> str | None:
    """Why this call of a writing op cannot be made on copies."""
    op = writing_overload(target)
    if target is not op and len(target.overloads()) > 1:
        return "it has several overloads"
    written = written_by(op, args, kwargs)
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if any(each.alias_info for each in schema_of(op).returns):
        return "it returns one of them"
    if any(sum(one.untyped_storage() is other.untyped_storage() for other in tensors) > 1 for one in written):
        return "they share memory"
    if not all(is_dense(TensorType.of(each)) for each in written):
        return "one of them is a view with gaps"
    if sum(each.nbytes for each in written) > _MOST_COPIED_BYTES:
        return "they are too large to copy"
    return "gradients flow through them" if trains and any(each.requires_grad for each in tensors) else None


def call_twin(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Acts as `op` does, by ops that the tracer can make functional."""
    schema, written = schema_of(op), written_by(op, args, kwargs)
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    values = [given.get(each.name, each.default_value) for each in schema.arguments]
    counts = len(written), len(schema.returns)
    outputs = _twin(op, counts[0])(*values)
    outputs = outputs if sum(counts) > 1 else [outputs][: sum(counts)]
    for tensor, new in zip(written, outputs, strict=False):
        tensor.copy_(new)
    results = tuple(outputs[len(written) :])
    return results if len(results) > 1 else next(iter(results), None)


@functools.cache
def _twin(op: Any, count: int) -> Any:
    """It takes all arguments by position. It returns the `count` tensors that were written, and then `op`'s results."""
    schema = schema_of(op)
    names = [each.name for each in schema.arguments]
    is_written = [bool(each.alias_info and each.alias_info.is_write) for each in schema.arguments]

    def on_copies(*values: Any) -> Any:
        own = {
            name: pytree.tree_map_only(Tensor, torch.clone, value) if writes else value
            for name, value, writes in zip(names, values, is_written, strict=True)
        }
        result = op(**own)
        results = [*written_by(op, (), own), *(result if len(schema.returns) > 1 else [result] * len(schema.returns))]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    stem = str(op).removesuffix(".default").replace(".", "__")
    spellings = (f"{stem}_{number}" if number else stem for number in itertools.count())
    name = next(each for each in spellings if not hasattr(torch.ops.on_copies, each))
    parameters = ", ".join(f"{_spelled(each.real_type)} {each.name}" for each in schema.arguments)
    returns = ", ".join([*["Tensor"] * count, *(_spelled(each.real_type) for each in schema.returns)])
    _library.define(f"{name}({parameters}) -> ({returns})", tags=[tag for tag in op.tags if "seeded" in tag.name])
    _library.impl(name, on_copies, "CompositeExplicitAutograd")
    torch.library.register_fake(f"on_copies::{name}", on_copies, lib=_library)
    return getattr(torch.ops.on_copies, name).default


def _spelled(kind: Any) -> str:
    """A type as a schema writes it."""
    if isinstance(kind, torch.OptionalType | torch.ListType):
        return _spelled(kind.getElementType()) + ("?" if isinstance(kind, torch.OptionalType) else "[]")
    return "Scalar" if isinstance(kind, torch.NumberType) else str(kind)
