"""Keeps the example's values out of a file, whether they come by the arguments, the result or the graph."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compiler.ir.graph import Graph
from compiler.saved.contents import Contents
from compiler.saved.digests import matches, private_kind
from compiler.saved.errors import SavedModelError, quoted, require
from compiler.saved.values import Description, describe, describe_with, digests_in, leaves_of
from compiler.support.redaction import without_paths

_TELLING = 4  # Fewer values than this turn up in a model by chance.
_OUTSIDE = "Do that outside the model, and pass and return tensors."


def describe_call(
    arguments: Mapping[str, Any],
    given: Sequence[Tensor],
    result: Any,
    returned: Sequence[Tensor],
    unread: Collection[str | bytes] = (),
) -> tuple[dict[str, Description], Description]:
    """The descriptions of the arguments, whose tensors are `given`, and of the result, whose tensors are `returned`.

    `unread` is as for `describe`. A text that the result holds counts as read, and is taken from each call.
    """
    ignored = set(unread).difference(leaf for leaf in leaves_of(result) if isinstance(leaf, str | bytes))
    described = {name: describe(value, _positions(given), ignored) for name, value in arguments.items()}
    digests = list(digests_in(list(described.values())))
    takes_data = any(kind != "number" for _, kind, _, _ in digests)
    names = {leaf for leaf in leaves_of(dict(arguments)) if type(leaf) is str} - ignored

    def hide(value: Any, is_key: bool) -> Description | None:
        if echoed := next((digest for digest in digests if matches(digest, value)), None):
            return echoed
        kind = private_kind(value)
        require(kind != "text" or without_paths(value) == value, "it returns an absolute path")
        is_own = kind == "text" and (value in names or (_is_literal(value) and (is_key or len(value) != 1)))
        if takes_data and kind in ("text", "numbers") and not is_own:
            raise _leak(f"it returns {quoted(value)}, which may be made from the example's Python values", _OUTSIDE)
        return None

    return described, describe_with(result, _positions(returned), hide)


def refuse_leaks(
    contents: Contents, tensors: Sequence[Tensor], arguments: Mapping[str, Any], held: Iterable[Tensor]
) -> None:
    """Raises if a tensor holds example data. `tensors` has one per input; the model `held` some before its call."""
    places, old = contents.places("weight", "state", "constant"), set(map(id, held))
    digests = [digest for digest in digests_in(list(contents.arguments.values())) if digest[1] != "number"]
    read = [leaf for leaf in leaves_of(dict(arguments)) if any(matches(digest, leaf) for digest in digests)]
    made = [tensors[place] for place in places if id(tensors[place]) not in old]
    if read and (any(tensor.numel() > 1 for tensor in made) or _spells_any(contents.graph, made, read)):
        raise _leak(
            "it takes text or a list of numbers, and makes tensors of Python values, which may be those",
            "Tokenize outside the model and pass tensors, and keep fixed values in a buffer.",
        )
    example = [tensors[place] for place in contents.places("argument")]
    example += [torch.tensor(list(_utf8(each)), device="cpu") for each in read if isinstance(each, str | bytes)]
    samples = [sample for tensor in example for sample in _samples(tensor)]
    for place in places:
        if not isinstance(tensors[place], nn.Parameter) and _holds_any(tensors[place], samples):
            raise _leak(
                f"its tensor {quoted(contents.inputs[place])} holds a copy of the example",
                "Reset that tensor before you save.",
            )


def drop_messages(graph: Graph) -> None:
    """Replaces assertion messages, which come from the user's source and may quote the example."""
    for node in graph.nodes:
        if "assert_msg" in node.args:
            node.args["assert_msg"] = "An assertion in the saved model failed."


def _leak(cause: str, cure: str) -> SavedModelError:
    return SavedModelError(f"Cannot save the model without the example's data, because {cause}.\n{cure}")


def _positions(tensors: Sequence[Tensor]) -> dict[int, int]:
    return {id(tensor): place for place, tensor in enumerate(tensors)}


def _utf8(text: str | bytes) -> bytes:
    return text.encode(errors="replace") if isinstance(text, str) else text


def _is_literal(text: str) -> bool:
    """Whether a string is interned. Source literals and single characters are, and computed strings are not."""
    return sys.intern(f"{text} "[:-1]) is text


def _spells_any(graph: Graph, scalars: Sequence[Tensor], values: Sequence[Any]) -> bool:
    """Whether a loop over one of the values has left its items, in order, in the graph's numbers."""
    in_ops = [arg for node in graph.nodes for arg in node.args.values() if type(arg) in (int, float)]
    in_tensors = [tensor.item() for tensor in scalars if tensor.numel()]
    for value in values:
        forms = [list(map(ord, value)), _utf8(value)] if isinstance(value, str) else [value]
        for items in forms:
            for numbers in map(iter, (in_ops, in_tensors)):
                if len(set(items) - {-1, 0, 1, 2, 3}) >= _TELLING and all(item in numbers for item in items):
                    return True
    return False


def _samples(argument: Tensor) -> Iterator[Tensor]:
    """Its first and last rows, or the whole if those are short. Constants and ranges are not data, and are left out."""
    if argument.numel() >= _TELLING and not argument.is_complex():
        rows = argument.detach().reshape(-1, argument.shape[-1])
        for sample in (rows[0], rows[-1]) if rows.shape[1] >= _TELLING else (rows.flatten(),):
            if _is_telling(sample := sample.cpu()):
                yield sample


def _is_telling(sample: Tensor) -> bool:
    return len(sample.double().unique()) >= _TELLING and len(sample.double().diff().unique()) > 1


def _holds_any(tensor: Tensor, samples: Sequence[Tensor]) -> bool:
    if not samples or tensor.is_complex():
        return False
    stored = _bytes(tensor)
    return any(_is_telling(cast := sample.to(tensor.dtype)) and _bytes(cast) in stored for sample in samples)


def _bytes(tensor: Tensor) -> bytes:
    return (
        tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    )
