"""What can go wrong with a tuned-config file."""

from compiler.support.errors import NbtuneError, escaped


class ConfigError(NbtuneError, ValueError):
    """A file that cannot be read as a tuned config. It is left as it is."""


class ConfigNotFoundError(ConfigError, FileNotFoundError):
    """There is no file at the path."""


class ConfigSaveError(NbtuneError):
    """A save failed. The old file is whole, and the new results are still in memory."""


class EntryError(ConfigError):
    """One malformed entry. It is skipped, and the rest of the file is used."""


class ConfigWarning(UserWarning):
    """Something in a tuned-config file was skipped."""


def printable(text: object, limit: int = 200) -> str:
    """Someone else's text as one short line that a terminal will not act on."""
    whole = str(text)
    return escaped(whole[:limit]) + ("..." if len(whole) > limit else "")
