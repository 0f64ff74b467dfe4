"""The `nbtune` command: `tune` (which loads an `example`), `run`, `config`, `doctor` and `demo`.

`options` has the options that commands share, and `output` prints their text safely.
Each command imports what it needs, so that `--help` and `doctor` work without torch.
"""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import nbtune
from compiler.support.errors import NbtuneError, summarize
from nbtune.cli import config, doctor, run, tune
from nbtune.cli.output import FAILED, complain, say

app = typer.Typer(
    help="Compile PyTorch models to tuned Triton kernels, checked against eager.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(tune.tune)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(doctor.doctor)
app.add_typer(config.app, name="config")


@app.command()
def demo() -> None:
    """Compile and tune an example model, and show the result."""
    from nbtune.demo import main as run_demo

    run_demo()


def _show_version(asked: bool) -> None:
    if asked:
        say(f"nbtune {nbtune.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    streams = {each: each.errors for each in (sys.stdout, sys.stderr) if isinstance(each, io.TextIOWrapper)}
    for stream in streams:
        stream.reconfigure(errors="backslashreplace")
    script = None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: complain("warning", str(message))
            app(arguments, prog_name="nbtune")
    except run.Handover as handover:
        script = handover.run
    except NbtuneError as error:
        complain("error", str(error))
    except ImportError as error:
        complain("error", f"{summarize(error)}. Run `nbtune doctor` to see what is missing.")
    if script is None:
        sys.exit(FAILED)
    for stream, errors in streams.items():
        stream.reconfigure(errors=errors)
    sys.exit(script())
