"""Fills the HTML templates. Every value is escaped unless it is marked as markup."""

import contextlib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup, escape
from pygments.lexers.python import PythonLexer
from pygments.token import Token

if TYPE_CHECKING:
    from compiler.graph import Origin

_TOKEN_CLASSES: dict[Any, str] = {
    Token.Keyword: "k",
    Token.Operator.Word: "k",
    Token.Comment: "c",
    Token.Literal.Number: "n",
    Token.Literal.String: "s",
    Token.Name.Function: "f",
    Token.Name.Decorator: "f",
}
_CELL_FILE = re.compile(r"(?:(?<!\S)\S*ipykernel_\d+[/\\]\d+\.py|<ipython-input-[\w-]+>):(\d+)")
_INSTALLED = re.compile(r"(?<!\S)\S*[/\\](?:site|dist)-packages[/\\]")


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html.jinja").render(values)


def render_part(template: str, macro: str, *values: Any) -> str:
    return str(getattr(_environment().get_template(f"{template}.html.jinja").module, macro)(*values)).strip()


def highlight(source: str) -> Markup:
    """Pygments' own formatter wraps every name and comma, which makes a notebook several times larger."""
    parts = []
    for token, text in PythonLexer().get_tokens(source):
        name = next((name for kind, name in _TOKEN_CLASSES.items() if token in kind), None)
        parts.append(Markup('<span class="nbt-{}">{}</span>').format(name, text) if name else escape(text))
    return Markup("").join(parts)


def kernel_source(source: str) -> Markup:
    """Highlighted, with the places in its comments as the card names them."""
    return highlight(_place(source))


def _place(where: object) -> str:
    """A cell's temporary file name means nothing to its author, and where a package is installed little more."""
    return _INSTALLED.sub("", _CELL_FILE.sub(r"cell line \1", str(where)))


def _covered(origins: Iterable["Origin"]) -> str:
    """Each file's lines in ranges, such as `cell lines 4-6, 9`, or else the modules, for torch's own layers."""
    lines: dict[str, set[int]] = {}
    modules: dict[str, None] = {}
    for origin in origins:
        if origin.file:
            lines.setdefault(origin.file, set()).add(origin.line)
        elif origin.module:
            modules[origin.module] = None
    parts = []
    for file, numbers in lines.items():
        starts = sorted(number for number in numbers if number - 1 not in numbers)
        ends = sorted(number for number in numbers if number + 1 not in numbers)
        ranges = ", ".join(f"{a}\N{EN DASH}{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
        name = "cell" if _CELL_FILE.search(f"{file}:1") else Path(file).name
        parts.append(f"{name} {'lines' if len(numbers) > 1 else 'line'} {ranges}")
    if modules and not parts:
        parts.append(f"{'modules' if len(modules) > 1 else 'module'} {', '.join(modules)}")
    return "; ".join(parts)


def nearby(path: str) -> str:
    """A file in the notebook's folder, as its author would write it."""
    with contextlib.suppress(OSError, ValueError):
        return str(Path(path).relative_to(Path.cwd()))
    return path


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("notebook_ext"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(place=_place, figure=_figure, counted=_counted, covered=_covered, nearby=nearby)
    return environment
