"""Cuts a profiled file or cell down to the code that ran, since the rest may hold anything, such as a password."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator

from autotune.profiling.source_text import TextOf
from autotune.profiling.tables import LineRow

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def sources_of(rows: Iterable[LineRow], text_of: TextOf) -> dict[str, list[str]]:
    """Each file's lines. Those outside the functions and the top-level statements that ran are empty."""
    ran: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        if row.file:
            ran[row.file].add(row.line)
    return {file: _excerpt(text_of(file), numbers) for file, numbers in ran.items()}


def _excerpt(lines: list[str], ran: set[int]) -> list[str]:
    kept = set(ran)
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        kept.update(_kept(ast.parse("".join(lines)), ran))  # A cell with magics is not Python.
    return [line if number in kept else "" for number, line in enumerate(lines, 1)]


def _kept(parent: ast.AST, ran: set[int]) -> Iterator[int]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt) and not ran.isdisjoint(_span(node)):
            yield from _own_lines(node, ran)
        if not isinstance(node, ast.expr):
            yield from _kept(node, ran)


def _own_lines(node: ast.stmt, ran: set[int]) -> set[int]:
    """A simple statement, a function that ran without those defined in it, or else a block's first line."""
    if not hasattr(node, "body") and not isinstance(node, ast.Match):
        return set(_span(node))
    if isinstance(node, _FUNCTIONS):
        inner = [each for each in ast.walk(node) if each is not node and isinstance(each, _FUNCTIONS)]
        own = set(_span(node)).difference(*(_span(each)[1:] for each in inner))
        if any(number >= node.body[0].lineno for number in own & ran):
            return own
    return {node.lineno}


def _span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
