"""Get a model and its inputs from the user's FILE.py:FUNCTION."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from compiler.support.errors import UsageError, summarize
from nbtune.shadowing import SIBLINGS


def find_example(text: str) -> tuple[Path, str]:
    name, _, function = text.rpartition(":")
    if not name or not function.isidentifier():
        raise UsageError(f"{text!r} names no function. Give FILE.py:FUNCTION, such as net.py:make.")
    file = Path(os.path.expanduser(name))
    if not os.path.isfile(file):
        raise UsageError(f"{name} {'is a folder' if os.path.isdir(file) else 'does not exist'}. Give a Python file.")
    if file.suffix == ".ipynb":
        raise UsageError(f"{name} is a notebook. Use %%compile there, or move the function to a .py file.")
    return file.resolve(), function


class Loaded(NamedTuple):
    model: Any
    inputs: Any
    kwargs: dict[str, Any] | None
    up_to: Any


def find_largest(text: str, file: Path) -> str:
    """The function that `--up-to` names, as FUNCTION or as FILE.py:FUNCTION with the example's own file."""
    if text.isidentifier():
        return text
    name, _, function = text.rpartition(":")
    if not name or not function.isidentifier() or find_example(text)[0] != file:
        raise UsageError(f"--up-to is {text!r}. Name a function in {file.name} that returns the largest inputs.")
    return function


def load_example(file: Path, function_name: str, largest_name: str | None) -> Loaded:
    with _blaming(file):
        module = _import(file)
    make = _function(module, file, function_name, "(model, inputs)")
    make_largest = _function(module, file, largest_name, "the largest inputs") if largest_name else lambda: None
    with _blaming(file):
        result, largest = make(), make_largest()
    if largest_name and largest is None:
        raise UsageError(f"{largest_name}() returned None. Return the largest inputs, in the form of the example's.")
    if isinstance(result, tuple | list) and len(result) == 2:
        return Loaded(result[0], result[1], None, largest)
    if isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[2], dict | None):
        return Loaded(result[0], result[1], result[2], largest)
    found = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
    raise UsageError(f"{function_name}() returned {found}. Return (model, inputs), with several inputs in a tuple.")


def _function(module: ModuleType, file: Path, function_name: str, returns: str) -> Callable[[], Any]:
    function = getattr(module, function_name, None)
    if not callable(function):
        own = [
            name
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        cure = f"It has: {', '.join(own[:10])}." if own else f"Add one that returns {returns}."
        raise UsageError(f"{file.name} has no function {function_name}. {cure}")
    return function


def _import(file: Path) -> ModuleType:
    """Import a file as `python FILE` would, its folder on the path, but without running its `__main__` block."""
    name = file.stem
    if not name.isidentifier() or name in sys.modules or _names_another_module(name, file):
        name = "nbtune_example"
    loader = SourceFileLoader(name, str(file))
    spec = spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    sys.argv = [str(file)]
    loader.exec_module(module)
    return module


def _names_another_module(name: str, file: Path) -> bool:
    spec = find_spec(name)
    return spec is not None and (spec.origin is None or Path(spec.origin).resolve() != file)


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    """Name the user's last line in place of a traceback through our frames."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        place = f"{file.name}, line {lines[-1]}" if lines else file.name
        if isinstance(error, SystemExit):
            raise UsageError(f"{place} exits. Put its script code under `if __name__ == '__main__':`.") from error
        raise UsageError(f"{place}: {summarize(error, 400)}{_hidden_neighbours(file, error)}") from error


def _hidden_neighbours(file: Path, error: Exception) -> str:
    """A hint, if the error comes from a user's file that has the name of one of our packages."""
    if not isinstance(error, ImportError | AttributeError):
        return ""
    paths = (file.with_name(name + suffix) for name in SIBLINGS if f"'{name}" in str(error) for suffix in (".py", ""))
    return "".join(f"\n{path} has the name of one of nbtune's packages. Rename it." for path in paths if path.exists())
