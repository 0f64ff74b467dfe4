"""Fills the HTML templates. Every value is escaped unless it is marked as markup."""

import re
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup, escape
from pygments.lexers.python import PythonLexer
from pygments.token import Token

_TOKEN_CLASSES: dict[Any, str] = {
    Token.Keyword: "k",
    Token.Operator.Word: "k",
    Token.Comment: "c",
    Token.Literal.Number: "n",
    Token.Literal.String: "s",
    Token.Name.Function: "f",
    Token.Name.Decorator: "f",
}
_CELL_FILE = re.compile(r"(?:\S*ipykernel_\d+[/\\]\d+\.py|<ipython-input-[\w-]+>):(\d+)")


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html.jinja").render(values)


def highlight(source: str) -> Markup:
    """Pygments' own formatter wraps every name and comma, which makes a notebook several times larger."""
    parts = []
    for token, text in PythonLexer().get_tokens(source):
        name = next((name for kind, name in _TOKEN_CLASSES.items() if token in kind), None)
        parts.append(Markup('<span class="nbt-{}">{}</span>').format(name, text) if name else escape(text))
    return Markup("").join(parts)


def _place(where: object) -> str:
    """A cell's temporary file name means nothing to its author."""
    return _CELL_FILE.sub(r"cell line \1", str(where))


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
    environment.filters.update(place=_place, figure=_figure, counted=_counted)
    return environment
