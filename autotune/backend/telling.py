"""`torch.compile` returns an object with no place for a report, so the backend keeps its reports here."""

from __future__ import annotations

import warnings
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from autotune.report.live import CountingReport
from autotune.report.report import Report

if TYPE_CHECKING:
    from compiler.frontend.ledger import Ledger
    from compiler.frontend.specialization import Specialization

_reports: deque[Report] = deque(maxlen=256)


class FallbackWarning(UserWarning):
    """A graph runs eagerly, or a kernel of it failed."""


class GraphReport(CountingReport):
    """Its `plans` take in the buckets that are built later."""

    def __init__(self, found: Specialization, name: str) -> None:
        self._found, record = weakref.ref(found), found.record
        given = {"frozen": found.settings.freeze, "notes": record.notes, "plans": found.summaries}
        super().__init__(record.ledger, f"{name} ({found.inputs})", **given)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "plans" and (found := self._found()):
            value[:] = found.summaries
        return value


def reports() -> list[Report]:
    """One for each graph that the backend has compiled for a shape, or in buckets. The latest is last."""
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


def tell_eager(ledger: Ledger, name: str, note: str) -> None:
    tell(CountingReport(ledger, name, mode="eager", notes=[note]))
