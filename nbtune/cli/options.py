"""Options that several commands take."""

from typing import Annotated

import typer

PrecisionOption = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="The narrowest that linear layers may take: float8, int8 or int4.")
]
MaxErrorOption = Annotated[
    float | None, typer.Option(metavar="ERROR", help="The relative error that --precision may cost. Left out: 0.05.")
]
