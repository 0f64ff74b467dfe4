"""`nbtune run`: a script as it is, with the modules that it calls compiled."""

import functools
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType, TracebackType
from typing import Annotated, Any

import typer

from compiler.support.errors import UsageError, escaped
from nbtune.cli.options import ExecutorOption, FreezeOption, MaxErrorOption, PrecisionOption, StrictOption
from nbtune.cli.output import INTERRUPTED

_NO_MODULE = "nbtune: the script called no module that has weights, so nothing was compiled."


class Handover(BaseException):
    """Leaves the command line's own handling of errors, warnings and output before the script starts."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self.run = run
        """Gives the exit status, as `sys.exit` takes it."""


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG...]", help="The script's own.")] = None,
    tune: Annotated[str | None, typer.Option(metavar="TIME", help="Search for this long: 60, 90s or 2m.")] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="The file to read, and to write after a search.")
    ] = None,
    freeze: FreezeOption = False,
    strict: StrictOption = False,
    executor: ExecutorOption = "auto",
    precision: PrecisionOption = None,
    max_error: MaxErrorOption = None,
) -> None:
    """Run a script unchanged, with its models compiled. The report goes to standard error."""
    if not os.path.isfile(script):
        raise UsageError(
            f"There is no file {script}. Give the script's path, after nbtune's options and before its own."
        )
    from autotune.api import new_job

    names = functools.partial(_names_in, script)
    search = {} if tune is None else {"budget": tune}
    options = {"freeze": freeze, "strict": strict, "executor": executor, "precision": precision, "max_error": max_error}
    job = new_job(os.path.basename(script), names, search, config, **options)
    raise Handover(functools.partial(_run_script, job, script, arguments or []))


def _run_script(job: Any, script: str, arguments: list[str]) -> Any:
    sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(os.path.realpath(script))
    status, process = None, os.getpid()
    try:
        with job.running(is_program=True):
            try:
                runpy.run_path(script, run_name="__main__")
            except SystemExit as stop:
                status = stop.code
            if status or os.getpid() != process:  # No search for a script that has failed.
                raise SystemExit(status)
    except SystemExit:
        pass
    except BaseException as error:
        sys.excepthook(type(error), error.with_traceback(own := _from_script(error, script)), own)
        status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    if os.getpid() == process:
        job.on_ended()
        sys.stdout.flush()
        lines = str(job.report).split("\n") if job.parts else [_NO_MODULE, *job.report.notes]
        print(*map(escaped, lines), sep="\n", file=sys.stderr)
    return status


def _from_script(error: BaseException, script: str) -> TracebackType | None:
    first = error.__traceback__
    while first is not None and first.tb_frame.f_code.co_filename != script:
        first = first.tb_next
    return first if first or isinstance(error, SyntaxError) else error.__traceback__


def _names_in(script: str) -> dict[str, Any]:
    """The variables of the script's functions that are running, and its globals."""
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename == script:
            names = dict(frame.f_locals) | names if frame.f_code.co_name != "<module>" else frame.f_globals | names
        frame = frame.f_back
    return names
