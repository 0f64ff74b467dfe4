"""Tells a magic's options from the Python beside them, whose quotes and spaces must stay as they are."""

import ast
import re
import warnings
from typing import Any

_END_OF_CODE = re.compile(r"(?:^|\s)(?=--[a-z]|-b\s)|#")


def split_line(line: str, option: re.Pattern[str]) -> tuple[list[re.Match[str]], str, str]:
    """The options before and after the code, the code, and the first word that is neither. Comments are dropped."""
    before, rest = _options(line, option)
    end = next((at.start() for at in _END_OF_CODE.finditer(rest) if _is_python(rest[: at.start()])), len(rest))
    after, left = _options(rest[end:], option)
    unknown = "" if left.startswith("#") else next(iter(left.split()), "")
    return [*before, *after], rest[:end].strip(), unknown


def _options(text: str, option: re.Pattern[str]) -> tuple[list[re.Match[str]], str]:
    found: list[Any] = []
    while match := option.match(text := text.strip()):
        found.append(match)
        text = text[match.end() :]
    return found, text


def _is_python(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except (SyntaxError, ValueError):
        return False
    return True
