"""The options on the `%%compile` line."""

import argparse
import ast
import io
import keyword
import shlex
from dataclasses import dataclass
from typing import Any, NoReturn

from autotune.fleet.address import cluster_address
from autotune.search.budget import Limits
from compiler.ir.options import OPTIONS
from compiler.support.errors import UsageError


@dataclass(frozen=True)
class MagicOptions:
    model: str | None
    name: str | None
    up_to: str | None
    """An expression, to be evaluated once the cell has run."""
    search: dict[str, Any]
    """The arguments that only `autotune` takes. Empty if there is no search."""
    shared: dict[str, Any]
    """The arguments that `compile` takes too."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%compile: {message}. Run %%compile? for its options.")


def _parser() -> _Parser:
    # Options that are left out stay out, so that the defaults are those of `compile` and `autotune`.
    parser = _Parser(
        "%%%%compile",
        usage="%%%%compile [options]",
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=30, width=100),
    )
    add = parser.add_argument
    add("--tune", "--budget", dest="budget", nargs="?", const="60s", metavar="TIME", help="search for 90s, 2m... (60s)")
    add("--trials", type=int, metavar="N", help="search, timing at most this many candidates")
    add("--workers", metavar="WHERE", help="search here (local), on the usual Ray cluster (ray), or at an address")
    add("--storage", metavar="URL", help="search, and copy every trial to this Optuna database")
    add("--config", metavar="FILE", help="the tuned-config file, which a search writes (one in the cache folder)")
    add("--freeze", action="store_true", help="compute once what depends only on the weights")
    add("--precision", metavar="FORMAT", help="the narrowest that linear layers may take: float8, int8 or int4")
    add("--max-error", type=float, metavar="ERROR", help="the relative error that --precision may cost (0.05)")
    add("--strict", action="store_true", help="make a kernel that fails an error, not a fallback")
    add("--executor", metavar="NAME", help="auto, or interpreter to run the generated kernels on CPU tensors")
    add("--target", metavar="GPU", help="also build every kernel for this GPU (sm75 to sm120, gfx942)")
    add("--disable", nargs="+", action="extend", metavar="FUSION", help=f"leave off any of: {', '.join(OPTIONS)}")
    add("--compile-after", type=int, metavar="N", help="eager calls of a new shape before it is compiled (2)")
    add("--max-plans", type=int, metavar="N", help="plans to keep; the least recently used gives way (16)")
    add("--up-to", metavar="EXPRESSION", help="the largest inputs: a tensor, a tuple or a dict of keywords")
    add("--model", metavar="EXPRESSION", help="compile the last call of this, such as pipe.unet")
    add("--name", metavar="VARIABLE", help="where to put the result (MODEL_compiled)")
    return parser


def options_help() -> str:
    return _parser().format_help()


def parse_options(line: str) -> MagicOptions:
    """Parse the magic's line and check its values, so that a typo does not cost a run of the cell."""
    given = vars(_parser().parse_args(_words(line)))
    model, name, up_to, config = (given.pop(key, None) for key in ("model", "name", "up_to", "config"))
    if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"--name is {name!r}. Give a variable's name.")
    if up_to is not None:
        _check_expression(up_to := up_to.strip())
    search: dict[str, Any] = {key: given.pop(key) for key in ("budget", "trials", "workers", "storage") if key in given}
    if search:
        Limits.of(search.get("budget", 0), search.get("trials"))
        cluster_address(search.get("workers", "local"))
    if "disable" in given:
        given["disable"] = frozenset(part for word in given["disable"] for part in word.split(",") if part)
    from autotune.api import require_local, settings_of  # It imports torch, which `%load_ext` does not wait for.

    require_local(settings_of(**given).precision, search.get("workers", "local"))
    return MagicOptions(model, name, up_to, search, given | {"config": config})


def _check_expression(text: str) -> None:
    try:
        ast.parse(text, mode="eval")
    except (SyntaxError, ValueError):
        raise UsageError(f"--up-to is {text!r}. Give a Python expression, in quotes if it has spaces.") from None


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(unread := io.StringIO(line), posix=True)
    lexer.whitespace_split = True
    lexer.escape = lexer.commenters = ""  # A path may hold a backslash or a hash.
    words: list[str] = []
    try:
        while not line[unread.tell() :].lstrip().startswith("#") and (word := lexer.get_token()) is not None:
            words.append(word)
        return words
    except ValueError:
        raise UsageError("%%compile: a quotation mark is never closed. Add the other one.") from None
