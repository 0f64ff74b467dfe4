"""Fills the HTML templates. Every value is escaped unless it is marked as markup."""

import contextlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from compiler.support.source_files import is_cell, with_short_paths
from compiler.support.units import counted, figure

if TYPE_CHECKING:
    from compiler.ir.graph import Origin


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html.jinja").render(values)


def render_document(title: str, body: str) -> str:
    """A whole page around what `render` gave."""
    return render("page", title=title, body=Markup(body))


def render_part(template: str, macro: str, *values: Any) -> str:
    return str(getattr(_environment().get_template(f"{template}.html.jinja").module, macro)(*values)).strip()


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
        name = "cell" if is_cell(file) else Path(file).name
        parts.append(f"{name} {'lines' if len(numbers) > 1 else 'line'} {ranges}")
    if modules and not parts:
        parts.append(f"{'modules' if len(modules) > 1 else 'module'} {', '.join(modules)}")
    return "; ".join(parts)


def nearby(path: str) -> str:
    """The path relative to the notebook's folder, if it lies within it."""
    with contextlib.suppress(OSError, ValueError):
        return str(Path(path).relative_to(Path.cwd()))
    return path


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("notebook_ext"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(place=with_short_paths, figure=figure, counted=counted, covered=_covered, nearby=nearby)
    return environment
