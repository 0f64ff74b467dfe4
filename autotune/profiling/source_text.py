"""The text of the code that ran. A file may have been edited since it was imported, or since Python last read it."""

from __future__ import annotations

import dis
import linecache
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

from compiler.support.source_files import is_cell, is_installed

TextOf = Callable[[str], list[str]]
"""A file's lines."""


class SourceText:
    def __init__(self) -> None:
        self.outdated: dict[str, None] = {}
        """Files whose text is no longer that of the code."""

    def __call__(self, file: str) -> list[str]:
        return [] if file in self.outdated else linecache.getlines(file)

    def check(self, ran: Iterable[CodeType]) -> None:
        by_file: dict[str, list[CodeType]] = defaultdict(list)
        for code in ran:
            if not (is_installed(file := code.co_filename) or is_cell(file) or file.startswith("<")):
                by_file[file].append(code)
        for file, codes in by_file.items():
            if not _is_text_of(codes, file):
                linecache.checkcache(file)
                if not _is_text_of(codes, file) and linecache.getlines(file):
                    self.outdated[file] = None


def line_of(text_of: TextOf, file: str, number: int) -> str:
    return "".join(text_of(file)[number - 1 : number]).strip()


def _is_text_of(codes: list[CodeType], file: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            written = list(_within(compile("".join(linecache.getlines(file)), file, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return False
    # An import hook may have added to the code, and Dynamo leaves only a function's name and first line.
    return all(
        any(each.co_name == code.co_name and _agree(each, code) for each in written)
        for code in codes
        if not code.co_name.startswith("torch_dynamo")
    )


def _agree(written: CodeType, running: CodeType) -> bool:
    if any(name.startswith("__compiled_fn") for name in running.co_names):
        return written.co_firstlineno == running.co_firstlineno
    ours, theirs = _words(written), _words(running)
    return ours <= theirs and {line for line, _ in theirs} <= {line for *_, line in written.co_lines()}


def _words(code: CodeType) -> set[tuple[int | None, str]]:
    """The attributes, global names and operators on each line."""
    return {
        (step.positions.lineno, step.argval if step.opcode in dis.hasname else step.argrepr)
        for step in dis.get_instructions(code)
        if step.positions and (step.opcode in dis.hasname or step.opname == "BINARY_OP")
    }


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)
