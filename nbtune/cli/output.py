"""The commands' exit statuses, and their printing: as plain text, never as markup or terminal escapes."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from compiler.support.errors import escaped

FAILED = 2
"""The exit status of an error. 1 is for an answer of no: files that differ, or a broken installation."""
INTERRUPTED = 130

_WIDEST_COLUMN = 60


def say(text: str = "", style: str = "") -> None:
    if style:
        Console(soft_wrap=True).print(Text(escaped(text), style))
    else:
        print(escaped(text))


def complain(severity: str, message: str) -> None:
    sys.stdout.flush()
    colour = "red" if severity == "error" else "yellow"
    lines = "\n".join(escaped(line) for line in message.split("\n"))
    Console(stderr=True, soft_wrap=True).print(Text.assemble((f"{severity}: ", colour), lines))


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    """Aligned lines. Unlike a rich table they are never wrapped or cut, so that grep works on them."""
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
