"""Options that several commands take."""

from typing import Annotated

import typer

FreezeOption = Annotated[bool, typer.Option("--freeze", help="Compute once what depends only on the weights.")]
StrictOption = Annotated[bool, typer.Option("--strict", help="A kernel that fails is an error.")]
ExecutorOption = Annotated[str, typer.Option(metavar="NAME", help="auto, or interpreter for CPU tensors.")]
PrecisionOption = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="The narrowest that linear layers may take: float8, int8 or int4.")
]
MaxErrorOption = Annotated[
    float | None, typer.Option(metavar="ERROR", help="The relative error that --precision may cost. Left out: 0.05.")
]
