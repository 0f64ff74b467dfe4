"""Errors for users. Each names the cause and the fix, and shows no traceback."""


class NbtuneError(Exception):
    """The base of every error that nbtune raises on purpose."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback, and still halts Run All.
        return [f"{type(self).__name__}: {self}"]


class UsageError(NbtuneError, ValueError):
    """An argument that the user has to change."""


class ShardedError(UsageError):
    """Weights are needed between calls, when FSDP or the like has freed their memory."""


class KernelError(NbtuneError):
    """A generated kernel did not build, did not run or gave a wrong answer."""


class UnsuitableError(KernelError):
    """A candidate exceeds this GPU's resources, or is less accurate than eager. Another candidate may work."""


class UnsupportedGraphError(NbtuneError):
    """A captured graph holds something that a plan cannot express."""


class BadInputs(Exception):
    """Torch's own kernels refuse the inputs, so there is nothing to check against. The cause is their error."""


class OutdatedError(Exception):
    """A weight has another shape, dtype or device than a graph was traced with."""


def escaped(text: str) -> str:
    """The text with nothing that a terminal would act on."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def summarize(error: BaseException, limit: int = 200) -> str:
    """Another library's error as one short line."""
    lines = str(error).strip().splitlines()
    text = lines[0] if lines else ""
    if not isinstance(error, NbtuneError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
