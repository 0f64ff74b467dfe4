"""`torch.compile` returns an object with no place for a report, so the backend keeps its reports here."""

from __future__ import annotations

import warnings
from collections import deque

from autotune.report.report import Report

_reports: deque[Report] = deque(maxlen=256)


class FallbackWarning(UserWarning):
    """A graph runs eagerly, or a kernel of it failed."""


def reports() -> list[Report]:
    """One for each graph and shape that the backend has compiled, the latest last."""
    return list(_reports)


def tell(report: Report) -> None:
    _reports.append(report)
    is_eager = report.mode == "eager"
    causes = [item for item in report.fallbacks if item.kind == "failed" or (is_eager and item.op == "graph")]
    if causes or is_eager:
        what = "runs eagerly" if is_eager else "runs in part on torch's kernels"
        reason = causes[0].reason if causes else " ".join(report.notes)
        text = f"nbtune: {report.model} {what}: {reason.rstrip('.')}. See nbtune.backend.reports()."
        warnings.warn(text, FallbackWarning, stacklevel=1)


def tell_eager(name: str, note: str) -> None:
    tell(Report(name, mode="eager", notes=[note]))
