"""A row of `report.events`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Event:
    """A compilation, or all the eager calls that had one cause."""

    kind: Literal["compiled", "eager"]
    reason: str
    inputs: str
    """Those of the latest such call."""
    count: int
    seconds: float
    """The host's time, in all."""
