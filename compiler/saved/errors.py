"""What can go wrong with a saved model."""

from compiler.support.errors import NbtuneError


class SavedModelError(NbtuneError, ValueError):
    """A model that cannot be saved, or a file that cannot be loaded."""


class SavedModelNotFoundError(SavedModelError, FileNotFoundError):
    """There is no file at the path."""


class InvalidError(Exception):
    """Something that the format does not allow. The message is a clause that says what."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidError(problem)


def quoted(value: object) -> str:
    """A short, escaped repr of a value from a file, safe to print in a terminal."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
