"""Python source as HTML, in the colours of the notebook's theme."""

from typing import Any

from markupsafe import Markup, escape
from pygments.lexers.python import PythonLexer
from pygments.token import Token

from compiler.support.source_files import with_short_paths

_TOKEN_CLASSES: dict[Any, str] = {
    Token.Keyword: "k",
    Token.Operator.Word: "k",
    Token.Comment: "c",
    Token.Literal.Number: "n",
    Token.Literal.String: "s",
    Token.Name.Function: "f",
    Token.Name.Decorator: "f",
}


def highlight(source: str) -> Markup:
    """Source as HTML. Pygments' own formatter wraps every name and comma, making a notebook several times larger."""
    parts = []
    for token, text in PythonLexer().get_tokens(source):
        name = next((name for kind, name in _TOKEN_CLASSES.items() if token in kind), None)
        parts.append(Markup('<span class="nbt-{}">{}</span>').format(name, text) if name else escape(text))
    return Markup("").join(parts)


def kernel_source(source: str) -> Markup:
    """Highlighted, with the places in its comments as the card names them."""
    return highlight(with_short_paths(source))
