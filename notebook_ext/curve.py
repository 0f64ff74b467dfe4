"""Times over a search, placed for the `curve` macro, which draws them as inline SVG in the theme's colours."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Curve:
    """Places are percentages from the top left. Times are on a logarithmic scale."""

    points: list[tuple[float, float]]
    path: str
    """The best so far, in steps."""
    slowest: float
    fastest: float

    @staticmethod
    def of(times: Sequence[tuple[float, float]], end: float) -> Curve:
        """`times` pairs a moment with a time. The axis runs from the first moment to `end`."""
        began = times[0][0]
        slowest, fastest = max(time for _, time in times), min(time for _, time in times)

        def across(moment: float) -> float:
            return round(100 * (moment - began) / (end - began), 1) if end > began else 0.0

        def down(time: float) -> float:
            is_flat = not 0 < fastest < slowest
            return 50.0 if is_flat else round(100 * math.log(slowest / time) / math.log(slowest / fastest), 1)

        points = [(across(moment), down(time)) for moment, time in times]
        bests = itertools.accumulate((y for _, y in points), max)
        steps = "".join(f"H{x:g}V{y:g}" for (x, _), y in zip(points, bests, strict=True))
        return Curve(points, f"M0 {points[0][1]:g}{steps}H100", slowest, fastest)
