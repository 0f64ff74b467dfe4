"""A config as text that is good in a diff: sorted, ASCII, one kernel or pick to a line."""

import json
from collections.abc import Iterable
from typing import Any

from autotune.config.codec import GRAPH_FIELDS, KERNEL_FIELDS
from autotune.config.reader import FORMAT, MARKER
from autotune.config.tables import TunedConfig

_sorted_json = json.JSONEncoder(sort_keys=True).encode
_ordered_json = json.JSONEncoder().encode


def render(config: TunedConfig) -> str:
    devices = []
    for device, section in sorted(config.sections.items(), key=lambda item: item[0]):
        fields = [
            *_members({"name": device.name, "arch": device.arch}),
            *_members(dict(sorted(section.extra.items()))),
            '"graphs": ' + _block("[]", map(_graph, section.graphs.to_json()), 3),
            '"kernels": ' + _block("[]", map(_kernel, section.kernels.to_json()), 3),
        ]
        devices.append(_block("{}", fields, 2))
    header = _members({MARKER: FORMAT, **dict(sorted(config.extra.items()))})
    return _block("{}", [*header, '"devices": ' + _block("[]", devices, 1)], 0) + "\n"


def _kernel(raw: Any) -> str:
    if type(raw) is not dict:
        return _sorted_json(raw)
    members = [
        f"{_ordered_json(name)}: {_fastest_first(value) if name == 'best_us' else _sorted_json(value)}"
        for name, value in _in_order(raw, KERNEL_FIELDS).items()
    ]
    return "{" + ", ".join(members) + "}"


def _fastest_first(best: Any) -> str:
    if type(best) is not dict or any(type(time) not in (int, float) or time != time for time in best.values()):
        return _sorted_json(best)
    return _ordered_json(dict(sorted(best.items(), key=lambda item: (item[1], item[0]))))


def _graph(raw: Any) -> str:
    if type(raw) is not dict or type(raw.get("picks")) is not dict:
        return _sorted_json(raw)
    fields = _in_order(raw, GRAPH_FIELDS)
    picks = _block("{}", _members(dict(sorted(fields.pop("picks").items()))), 4)
    return "{" + ", ".join([*_members(fields), f'"picks": {picks}']) + "}"


def _in_order(raw: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    return {name: raw[name] for name in (*known, *sorted(raw.keys() - known)) if name in raw}


def _members(fields: dict[str, Any]) -> list[str]:
    return [f"{_ordered_json(name)}: {_sorted_json(value)}" for name, value in fields.items()]


def _block(brackets: str, items: Iterable[str], level: int) -> str:
    indent = "  " * level
    body = f",\n{indent}  ".join(items)
    return f"{brackets[0]}\n{indent}  {body}\n{indent}{brackets[1]}" if body else brackets
