"""Lets a semicolon hide a magic's result. IPython 7, which Colab has, lacks the decorator for that."""

from collections.abc import Callable
from typing import Any, TypeVar

Magic = TypeVar("Magic", bound=Callable[..., Any])


def output_can_be_silenced(magic: Magic) -> Magic:
    vars(magic)["_ipython_magic_output_can_be_silenced"] = True
    return magic
