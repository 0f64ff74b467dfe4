"""`nbtune config show`, `diff` and `merge`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from nbtune.cli.output import say

app = typer.Typer(help="Read, compare and join tuned-config files.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def show(
    file: Annotated[Path | None, typer.Argument(help="Left out: the default file, in the cache folder.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every entry, however many.")] = False,
) -> None:
    """List what a file holds for each device."""
    from autotune.config.reader import read_config
    from autotune.config.store import default_path
    from nbtune.cli import config_views

    path = file or default_path()
    if file is None and not os.path.exists(path):
        say(f"Nothing is tuned yet: the default file, {path}, does not exist.")
    else:
        config_views.show(path, read_config(path), None if everything else config_views.USUAL_ROWS)


@app.command()
def diff(
    old: Path,
    new: Path,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 if the files differ.")] = False,
) -> None:
    """List the entries that were added, removed or changed."""
    from autotune.config.reader import read_config
    from nbtune.cli import config_views

    if config_views.diff(read_config(old), read_config(new)) and exit_code:
        raise typer.Exit(1)


@app.command()
def merge(
    files: list[Path],
    output: Annotated[Path, typer.Option("--output", "-o", help="If it exists, its entries take part too.")],
) -> None:
    """Join files, keeping the faster entry wherever they overlap."""
    from autotune.config.reader import read_config
    from autotune.config.store import update_file
    from autotune.config.tables import TunedConfig
    from nbtune.cli import config_views

    merged = TunedConfig()
    for file in files:
        config = read_config(file)
        config_views.warn_of_malformed(file, config)
        merged.absorb(config)
    also = os.path.exists(output) and not any(output.samefile(file) for file in files)
    written = update_file(output, lambda on_disk: on_disk.absorb(merged))
    say(f"Wrote {output}{', with what it already held' if also else ''}: {config_views.summary(written)}.")
