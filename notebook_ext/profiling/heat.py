"""Chooses the source lines that a heat map shows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from IPython.core.getipython import get_ipython
from markupsafe import Markup

from autotune.profiling import Profile
from autotune.profiling.tables import LineRow
from compiler.support.redaction import redacted
from compiler.support.source_files import is_cell, is_installed, short_name
from notebook_ext.highlighting import highlight

_MOST_LINES = 20  # Of the slowest, and of their callers. `to_dataframe` has the rest.
_LEAST_SHARE = 0.005
_WHOLE_CELL = 80  # All that ran of a cell is shown, up to so many lines.
_BRIDGED = 3  # A gap of so many lines takes no more room to show than to leave out.
_WIDTH = 160


class Shown(NamedTuple):
    number: int
    code: Markup
    row: LineRow | None
    eager: LineRow | None
    after_gap: bool


class Listing(NamedTuple):
    title: str
    lines: list[Shown]


def listings(profile: Profile, redact: bool = False) -> list[Listing]:
    """One for each file, the user's first. A compiled model's lines are paired with its original's."""
    before = profile.eager
    rows = {(row.file, row.line): row for row in profile.lines if row.file}
    eager = {(row.file, row.line): row for row in before.lines if row.file} if before else {}
    chosen: dict[str, list[int]] = {}
    for row in _slowest(profile) + (_slowest(before) if before else []):
        chosen.setdefault(row.file, []).append(row.line)
    result: list[Listing] = []
    for file, numbers in chosen.items():
        text = _text(profile, file)
        text = redacted(text) if redact else text
        if is_cell(file) and not result and sum(map(bool, text)) <= _WHOLE_CELL:
            numbers += [number for number, line in enumerate(text, 1) if line.strip()]
        shown = sorted({*numbers, *(header for number in numbers for header in _headers(text, number))})
        lines = [
            Shown(number, _code(text, number), rows.get((file, number)), eager.get((file, number)), after_gap)
            for number, after_gap in _bridged(shown, text)
        ]
        result.append(Listing(_title(file), lines))
    return result


def _text(profile: Profile, file: str) -> list[str]:
    """The lines that ran in the compiled model or in its original."""
    texts = [each.sources.get(file, []) for each in (profile.eager, profile) if each]
    return [next(filter(None, same), "") for same in itertools.zip_longest(*texts)]


def _slowest(profile: Profile) -> list[LineRow]:
    """The slowest lines. Only the user's also rank by what they call, since a library's are mostly wrappers."""
    rows = [row for row in profile.lines if row.file]
    callers = sorted((row for row in rows if not is_installed(row.file)), key=lambda row: -row.total_ms)
    return callers[:_MOST_LINES] + [row for row in rows[:_MOST_LINES] if row.ms >= _LEAST_SHARE * profile.ms]


def _headers(text: Sequence[str], number: int) -> Iterator[int]:
    """The lines that open the function and the class around this one."""
    if not 0 < number <= len(text):
        return
    depth = _indent(text[number - 1])
    for earlier in range(number - 1, 0, -1):
        line = text[earlier - 1]
        if depth and line.lstrip().startswith(("def ", "class ")) and _indent(line) < depth:
            depth = _indent(line)
            yield earlier


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _bridged(numbers: list[int], text: Sequence[str]) -> Iterator[tuple[int, bool]]:
    for previous, number in zip([numbers[0], *numbers], numbers, strict=False):
        is_near = number - previous <= _BRIDGED and all(text[previous : number - 1])
        yield from ((between, False) for between in range(previous + 1, number) if is_near)
        yield number, not is_near


def _code(text: Sequence[str], number: int) -> Markup:
    line = text[number - 1].rstrip() if 0 < number <= len(text) else ""
    return highlight(line if len(line) <= _WIDTH else f"{line[:_WIDTH]}…").rstrip("\n")


def _title(file: str) -> str:
    shell = get_ipython()
    label = shell.compile.format_code_name(file) if shell and hasattr(shell.compile, "format_code_name") else None
    return " ".join(label) if label else short_name(file)
