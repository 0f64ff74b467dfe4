"""`nbtune tune`: autotune without a notebook."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from nbtune.cli.example import find_example, find_largest, load_example
from nbtune.cli.options import ExecutorOption, FreezeOption, MaxErrorOption, PrecisionOption, StrictOption
from nbtune.cli.output import FAILED, INTERRUPTED, complain, say


def tune(
    example: Annotated[
        str, typer.Argument(metavar="FILE.py:FUNCTION", help="Returns (model, inputs) or (model, inputs, kwargs).")
    ],
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="The file to resume from and save to. Left out: the default.")
    ] = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="How long to search: 60, 90s or 2m.")] = "60s",
    trials: Annotated[int | None, typer.Option(metavar="N", help="The most trials to time.")] = None,
    freeze: FreezeOption = False,
    strict: StrictOption = False,
    executor: ExecutorOption = "auto",
    target: Annotated[str | None, typer.Option(metavar="ARCH", help="Also build for this GPU, such as sm90.")] = None,
    disable: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Fusions to leave off, with commas or repeated.")
    ] = None,
    compile_after: Annotated[int, typer.Option(metavar="N", help="Eager calls before a new shape is compiled.")] = 2,
    max_plans: Annotated[int, typer.Option(metavar="N", help="How many plans are kept.")] = 16,
    up_to: Annotated[
        str | None, typer.Option(metavar="FUNCTION", help="In the same file. Returns the largest inputs to tune for.")
    ] = None,
    precision: PrecisionOption = None,
    max_error: MaxErrorOption = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tune on this Ray cluster's GPUs: ray://HOST:10001, or auto.")
    ] = None,
    storage: Annotated[str | None, typer.Option(metavar="URL", help="An Optuna database for every trial.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Tune the model that a function returns, and save the winners."""
    file, function = find_example(example)
    largest = None if up_to is None else find_largest(up_to, file)

    from autotune.api import autotune, example_of, open_archive, require_local, settings_of
    from autotune.config import ConfigStore
    from autotune.fleet.address import cluster_address, probe
    from autotune.search.budget import Limits

    options: dict[str, Any] = {
        "freeze": freeze,
        "strict": strict,
        "executor": executor,
        "target": target,
        "disable": frozenset(name for names in disable or () for name in names.replace(",", " ").split()),
        "compile_after": compile_after,
        "max_plans": max_plans,
        "precision": precision,
        "max_error": max_error,
    }
    # Mistakes are found before the model is loaded, which can take minutes, and can change the working folder.
    workers = "local" if ray is None else ray
    require_local(settings_of(**options).precision, workers)
    Limits.of(budget, trials)
    path = None if config is None else ConfigStore.open(config).path
    archive = open_archive(storage)
    options |= {"workers": workers, "storage": archive and archive.storage}
    if address := cluster_address(workers):
        probe(address)

    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        model, inputs, kwargs, options["up_to"] = load_example(file, function, largest)
        fast = autotune(model, inputs, kwargs=kwargs, budget=budget, trials=trials, config=path, **options)
        if (report := fast.report).mode == "pending" and report.notes and (example_call := example_of(inputs, kwargs)):
            fast(*example_call[0], **example_call[1])  # As the note says, only a real call compiles it.
    for line in (json.dumps(report.to_dict(), indent=2) if as_json else str(report)).split("\n"):
        say(line)
    if report.save_error:
        complain("error", "The results were not saved.")  # A warning has already said why.
        raise typer.Exit(FAILED)
    if report.interrupted:
        raise typer.Exit(INTERRUPTED)
