"""A kind of call in words: its label, and how it differs from another. All that is in its `key` has a name here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiler.ir.labels import inputs_label
from compiler.ir.serialization import dtype_name
from compiler.support.autocast import current_autocast
from compiler.support.structure import Structure, flatten
from compiler.support.torch_private import default_device, library_flags
from compiler.support.wording import brief, changed

_MAX_LISTED = 3
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Fact:
    text: str
    identity: Any = field(default=None, repr=False)
    """Tells apart values that read alike."""


Facts = dict[str, Fact]
_ABSENT = Fact("absent")


def label_of(tensors: Sequence[Any]) -> str:
    """The shapes, dtypes and any unusual layouts of a call's first three tensors, and autocast if that is on."""
    shown = [each for each in tensors if isinstance(each, Tensor) and not each.is_nested][:_MAX_LISTED]
    labels = [f"{inputs_label((each,), {})} {_layout(each)}".removesuffix(" contiguous") for each in shown]
    return ", ".join(labels) + (f" under {autocast} autocast" if (autocast := _autocast()) else "")


def facts_of(args: Sequence[Any], kwargs: dict[str, Any], names: Sequence[str], training: bool, trains: bool) -> Facts:
    """`names` are those of the positional parameters."""
    facts = {
        "the mode": Fact("train" if training else "eval"),
        "the need for a backward pass": Fact("yes" if trains else "no"),
        "autocast": Fact(_autocast() or "off", current_autocast()),
        "one of torch's settings for TF32, determinism, cuDNN or attention": Fact("", library_flags()),
        "the default dtype": Fact(dtype_name(torch.get_default_dtype())),
        "the default device": Fact(str(default_device())),
    }
    named = {names[place] if place < len(names) else f"args[{place}]": each for place, each in enumerate(args)}
    structure, tensors = flatten(named | kwargs)
    seen: dict[int, str] = {}
    for name, part in structure[2]:
        facts.update(_facts(name, part, tensors, seen))
    return facts


def difference(new: Facts, known: Iterable[Facts]) -> str:
    """What sets a call apart from the nearest of those known, or the latest of those as near."""
    nearest = min((_changes(old, new) for old in reversed(list(known))), key=len)
    if not nearest:
        return "The strides of a tensor, or the way that the arguments are passed, changed."
    text = "; ".join(nearest[:_MAX_LISTED])
    more = f"; and {len(nearest) - _MAX_LISTED} more" if len(nearest) > _MAX_LISTED else ""
    return f"{text[0].upper()}{text[1:]}{more}."


def told_apart(kinds: Sequence[tuple[str, Facts]]) -> list[str]:
    """Their labels. Those that read alike also get what differs among them."""
    labels = []
    for label, facts in kinds:
        alike = [other for same, other in kinds if same == label]
        names = [name for name in facts if any(other.get(name) != facts[name] for other in alike)]
        details = [f"{name}: {facts[name].text or 'differs'}" for name in names[:_MAX_LISTED]]
        labels.append(f"{label} ({'; '.join(details)})".strip() if details else label)
    return labels


def _changes(old: Facts, new: Facts) -> list[str]:
    changes = []
    for name in new | old:
        before, after = old.get(name, _ABSENT), new.get(name, _ABSENT)
        is_detail = " of `" in name and _ABSENT in (before, after)  # That the tensor came or went is told once.
        if before != after and not is_detail:
            changes.append(changed(name, before.text, after.text))
    return changes


def _facts(name: str, part: Structure, tensors: Sequence[Tensor], seen: dict[int, str]) -> Iterator[tuple[str, Fact]]:
    children: list[tuple[str, Structure]] = []
    match part:
        case ("tensor", place) if place in seen:
            fact = Fact(f"the same tensor as `{seen[place]}`")
        case ("tensor", place):
            seen[place] = name
            fact = Fact(brief(tensors[place]) + " with attributes" * bool(vars(tensors[place])))
            yield from ((f"the {what} of `{name}`", Fact(text)) for what, text in _details(tensors[place]).items())
        case ("constant", _, value):
            fact = Fact(brief(value), part)
        case ("float", text):
            fact = Fact(brief(float.fromhex(text)))
        case ("shared", same):
            fact = Fact(brief(same.value), same)
        case ("tuple", kind, items):
            fact = Fact(f"a {kind.__name__} of {len(items)}")
            children = [(f"{name}[{place}]", item) for place, item in enumerate(items)]
        case ("object", kind, items, attributes):
            fact = Fact(f"a {kind.__name__}" + (f" of {len(items)}" if items else ""))
            children = [(f"{name}[{brief(key)}]", item) for key, item in items]
            children += [(f"{name}.{key}", item) for key, item in attributes]
        case ("opaque", kind, detail):
            fact = Fact(f"a {kind.__name__}" + ("" if detail is None else f" {brief(detail)}"))
        case _:
            fact = Fact("an object that is passed twice", part)
    yield f"`{name}`", fact
    for child, item in children:
        yield from _facts(child, item, tensors, seen)


def _details(tensor: Tensor) -> dict[str, str]:
    shape = "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"
    return {"size": shape, "dtype": dtype_name(tensor.dtype), "device": str(tensor.device), "layout": _layout(tensor)}


def _layout(tensor: Tensor) -> str:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return dtype_name(tensor.layout)
    if tensor.is_conj() or tensor.is_neg():
        return "conjugated" if tensor.is_conj() else "negated"
    if tensor.is_contiguous():
        return "contiguous"
    if (form := _FORMATS.get(tensor.dim())) and tensor.is_contiguous(memory_format=form):
        return dtype_name(form)
    return f"strides {tensor.stride()}"


def _autocast() -> str:
    return " and ".join(dict.fromkeys(dtype_name(each) for each in current_autocast() if each))
