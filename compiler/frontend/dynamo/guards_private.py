"""Puts a failed guard of Dynamo's into the user's words."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Mapping
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from compiler.support.wording import brief, changed

_UNKNOWN = object()
_SOURCE = re.compile(r"\b[LG]\['[^']+'\](?:\.\w+|\[(?:'[^']*'|-?\d+)\])*")
_GLOBAL_STATE = {"grad_mode": "Gradients were turned on or off.", "num_threads": "The number of threads changed."}
_TENSOR = {"size": "size", "rank": "size", "stride": "layout", "dtype": "dtype", "requires_grad": "`requires_grad`"}
_RENAMED = [
    (r"^L\['forward'\]\.__self__|^L\['self'\]", "model"),
    (r"^L\['kwargs'\]\['(\w+)'\]", r"\1"),
    (r"^G\['__import_\w+'\]\.", ""),
    (r"^[LG]\['([^']+)'\]", r"\1"),
    (r"\.(?:_modules|_parameters|_buffers|__dict__)\['([^']+)'\]", r".\1"),
    (r"\._modules$", ""),
]


def explain(guard: str, variables: Mapping[str, Any], scope: Mapping[str, Any]) -> str:
    """`guard` is Dynamo's text for it, and the others are the frame's locals and globals."""
    guard = guard.partition("  # ")[0].strip()
    if guard.startswith("GLOBAL_STATE changed:"):
        what = guard.partition(":")[2].strip()
        return _GLOBAL_STATE.get(what, f"A setting of torch's changed: {what}.")
    if not (found := _SOURCE.search(guard)):
        return "Something that the model reads changed."
    source, before, after = found[0], guard[: found.start()], guard[found.end() :]
    if hooks := re.search(r"\.(_global)?_(?:forward|backward)\w*_hooks", source):
        owner = "every module" if hooks[1] else f"`{_name(source[: hooks.start()], variables, scope)}`"
        return f"A hook was added to {owner}." if before == "not " else f"The hooks of {owner} changed."
    name, value = f"`{_name(source, variables, scope)}`", _value(source, variables, scope)
    if before == "tensor '":
        if "dispatch key" in after:
            return f"The device of {name} changed, or whether it is used under inference_mode."
        what = next((text for word, text in _TENSOR.items() if after.startswith(f"' {word}")), "type")
        sizes = re.search(r"index (\d+)\. expected (\d+), actual (\d+)", after) if what == "size" else None
        if sizes:
            return changed(f"Dimension {sizes[1]} of {name}", sizes[2], sizes[3]) + "."
        return f"The {what} of {name} changed."
    if before == "len(" and (old := re.match(r"\) [=!]= (\d+)", after)):
        if type(value) in (list, tuple, dict, set):
            return changed(f"The length of {name}", old[1], str(len(value))) + "."
        return f"The length of {name} changed."
    if value is _UNKNOWN:
        return f"{name} changed."
    if not before and (old := re.fullmatch(r" (?:==|is) (.+)", after)):
        try:
            return changed(name, brief(ast.literal_eval(old[1])), brief(value)) + "."
        except (ValueError, SyntaxError):
            pass
    if source.endswith(".__code__") or type(value) in (FunctionType, MethodType):
        return f"{name.replace('.__code__', '')} was patched or replaced."
    return f"{name} changed, and is now {brief(value)}."


def _name(source: str, variables: Mapping[str, Any], scope: Mapping[str, Any]) -> str:
    if cell := re.match(r"(.*)\.__closure__\[(\d+)\]\.cell_contents(.*)", source):
        function = _value(cell[1], variables, scope)
        if type(function) in (FunctionType, MethodType):
            source = function.__code__.co_freevars[int(cell[2])] + cell[3]
    for pattern, replacement in _RENAMED:
        source = re.sub(pattern, replacement, source)
    return source[-200:]


def _value(source: str, variables: Mapping[str, Any], scope: Mapping[str, Any]) -> Any:
    """Follows only what is stored: no property, `__getattr__` or `__getitem__` of the user's is run."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Subscript(ast.Name(root), ast.Constant(str() as key)):
                module = sys.modules.get(key.removeprefix("__import_").replace("_dot_", "."), _UNKNOWN)
                return variables[key] if root == "L" else module if key.startswith("__import_") else scope[key]
            case ast.Subscript(inner, index):
                owner = visit(inner)
                base: Any = next(each for each in (dict, list, tuple) if issubclass(type(owner), each))
                key = ast.literal_eval(index)
                return dict.get(owner, key, _UNKNOWN) if base is dict else base.__getitem__(owner, key)
            case ast.Attribute(inner, name):
                owner = visit(inner)
                if type(owner) in (MethodType, FunctionType, CellType):
                    return getattr(owner, name)
                value = inspect.getattr_static(owner, name)
                if type(value) is MemberDescriptorType or (name == "__dict__" and inspect.isgetsetdescriptor(value)):
                    return value.__get__(owner)
                return value if type(value) is FunctionType or not hasattr(type(value), "__get__") else _UNKNOWN
        return _UNKNOWN

    try:
        return visit(ast.parse(source, mode="eval").body)
    except (LookupError, AttributeError, StopIteration, SyntaxError, TypeError, ValueError):
        return _UNKNOWN
