"""Entries to and from JSON values. Everything that comes in is checked by type and range."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, cast

from autotune.config.entries import Entry, GraphEntry, KernelEntry, Pick, Timing, fastest
from autotune.config.errors import EntryError, printable
from compiler.kernels.candidate import Candidate, StoredFormats
from compiler.support.redaction import without_paths

KERNEL_FIELDS = (
    *("signature", "version", "label", "family", "dtype", "sizes"),
    *("best_us", "finished", "spent_s", "budget_s", "tuned_with", "tried"),
)
GRAPH_FIELDS = (
    *("key", "label", "time_us", "eager_faster", "disabled"),
    *("finished", "budget_s", "tuned_with", "tried", "formats", "picks"),
)

_NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,63}"
_VALUE = r"-?[0-9]{1,18}"
_CANDIDATE = re.compile(rf"{_NAME}( {_NAME}={_VALUE}){{0,64}}")
_COLUMNS = re.compile(rf"{_NAME}( {_NAME}){{0,64}}")
_ROW = re.compile(rf"{_VALUE}(,{_VALUE}){{0,63}}")
_TYPE_NAMES = {str: "text", bool: "true or false", dict: "an object", list: "a list"}


def encode(entry: Entry) -> dict[str, Any]:
    shared = {
        **entry.extra,
        "label": without_paths(entry.label),
        "finished": bool(entry.finished),
        "budget_s": _rounded(min(entry.budget_s, 1e15)),
        "tuned_with": entry.tuned_with,
    }
    if isinstance(entry, KernelEntry):
        return shared | {
            "signature": entry.signature,
            "version": entry.version,
            "family": entry.family,
            "dtype": entry.dtype,
            "sizes": {name: int(size) for name, size in entry.sizes.items()},
            "best_us": {_spell(candidate): _rounded(time) for time, candidate in entry.best},
            "spent_s": _rounded(entry.spent_s),
            "tried": _encode_tried(entry.tried),
        }
    if entry.formats:
        shared["formats"] = entry.formats._asdict() | {"layers": list(entry.formats.layers)}
    return shared | {
        "key": entry.key,
        "time_us": _rounded(entry.time_us),
        "eager_faster": bool(entry.eager_faster),
        "disabled": sorted(entry.disabled),
        "tried": " ".join(sorted(entry.tried)),
        "picks": {
            signature: {"candidate": _spell(pick.candidate), "version": pick.version}
            for signature, pick in entry.picks.items()
        },
    }


def decode_kernel(raw: object) -> KernelEntry:
    data = _typed(raw, dict, "the entry")
    best = [
        Timing(_time(time, "a time in best_us"), _candidate(text))
        for text, time in _typed(data.get("best_us"), dict, "best_us").items()
    ]
    return KernelEntry(
        signature=_typed(data.get("signature"), str, "signature"),
        version=_count(data.get("version"), "version"),
        family=_typed(data.get("family"), str, "family"),
        dtype=_typed(data.get("dtype"), str, "dtype"),
        sizes={name: _count(size, "a size") for name, size in _typed(data.get("sizes"), dict, "sizes").items()},
        best=fastest(best),
        tried=_decode_tried(data.get("tried", {})).union(timing.candidate for timing in best),
        spent_s=_amount(data.get("spent_s", 0), "spent_s"),
        **_shared_fields(data, KERNEL_FIELDS),
    )


def decode_graph(raw: object) -> GraphEntry:
    data = _typed(raw, dict, "the entry")
    disabled = _typed(data.get("disabled", []), list, "disabled")
    return GraphEntry(
        key=_typed(data.get("key"), str, "key"),
        time_us=_time(data.get("time_us"), "time_us"),
        disabled=frozenset(_typed(name, str, "a name in disabled") for name in disabled),
        picks={name: _pick(pick) for name, pick in _typed(data.get("picks", {}), dict, "picks").items()},
        tried=frozenset(_typed(data.get("tried", ""), str, "tried").split()),
        eager_faster=_typed(data.get("eager_faster", False), bool, "eager_faster"),
        formats=_formats(data["formats"]) if "formats" in data else None,
        **_shared_fields(data, GRAPH_FIELDS),
    )


def _shared_fields(data: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    return {
        "label": _typed(data.get("label", ""), str, "label"),
        "finished": _typed(data.get("finished", False), bool, "finished"),
        "budget_s": _amount(data.get("budget_s", 0), "budget_s"),
        "tuned_with": _typed(data.get("tuned_with", ""), str, "tuned_with"),
        "extra": {name: value for name, value in data.items() if name not in known},
    }


def _formats(raw: object) -> StoredFormats:
    data = _typed(raw, dict, "formats")
    layers = tuple(_typed(each, str, "a layer's format") for each in _typed(data.get("layers"), list, "layers"))
    max_error = data.get("max_error")
    _amount(max_error, "max_error")  # Only checked: rounded, it would no longer equal the user's.
    return StoredFormats(_typed(data.get("precision"), str, "precision"), cast(float, max_error), layers)


def _pick(raw: object) -> Pick:
    data = _typed(raw, dict, "a pick")
    return Pick(_candidate(data.get("candidate")), _count(data.get("version"), "a pick's version"))


def _spell(candidate: Candidate) -> str:
    # Not str(candidate): the file's spelling must not follow a change in how candidates are shown.
    return " ".join([candidate.variant, *(f"{name}={value:d}" for name, value in candidate.settings)])


def _candidate(text: object) -> Candidate:
    if not isinstance(text, str) or not _CANDIDATE.fullmatch(text):
        raise _wrong("a candidate", text, "a variant and whole-number knobs, as in 'tiled warps=4'")
    variant, *settings = text.split(" ")
    knobs = {name: int(value) for name, _, value in (setting.partition("=") for setting in settings)}
    if len(knobs) < len(settings):
        raise EntryError(f"the candidate {printable(text, 60)} sets a knob twice")
    return Candidate.of(variant, **knobs)


def _encode_tried(tried: Iterable[Candidate]) -> dict[str, str]:
    """A table for each variant, so that knob names are written once: {"tiled stages warps": "2,4 3,8"}."""
    tables = defaultdict(list)
    for candidate in sorted(tried):
        columns = " ".join([candidate.variant, *candidate.knobs])
        tables[columns].append(",".join(f"{value:d}" for _, value in candidate.settings))
    return {columns: " ".join(rows) for columns, rows in tables.items()}


def _decode_tried(raw: object) -> frozenset[Candidate]:
    tried = set()
    for columns, rows in _typed(raw, dict, "tried").items():
        if not _COLUMNS.fullmatch(columns):
            raise _wrong("a heading in tried", columns, "a variant and its knobs' names")
        variant, *names = columns.split(" ")
        if not names:
            tried.add(Candidate(variant))
        for row in _typed(rows, str, "a table in tried").split():
            if not _ROW.fullmatch(row) or row.count(",") + 1 != len(names):
                raise _wrong("a row in tried", row, f"{len(names)} whole numbers")
            tried.add(Candidate.of(variant, **dict(zip(names, map(int, row.split(",")), strict=True))))
    return frozenset(tried)


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _typed(value: object, expected: type, what: str) -> Any:
    if type(value) is not expected:
        raise _wrong(what, value, _TYPE_NAMES[expected])
    return value


def _count(value: Any, what: str) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
        raise _wrong(what, value, "a whole number, 0 or more")
    return int(value)


def _amount(value: Any, what: str) -> float:
    if type(value) not in (int, float) or not 0 <= value <= 1e15:
        raise _wrong(what, value, "a number, 0 or more")
    return _rounded(value)


def _time(value: Any, what: str) -> float:
    if type(value) not in (int, float) or not 0 < value <= 1e15:
        raise _wrong(what, value, "a number above 0")
    return _rounded(value)


def _wrong(what: str, value: object, expected: str) -> EntryError:
    found = {type(None): "null or missing", dict: "an object", list: "a list"}.get(type(value)) or repr(value)
    return EntryError(f"{what} is {printable(found, 60)}, and should be {expected}")
