"""What a comparison found, as data and as plain text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from autotune.report.report import as_json
from autotune.report.views import find_view
from compiler.support.redaction import redacted
from compiler.support.units import byte_size, duration, figure

if TYPE_CHECKING:
    from pandas import DataFrame

Status = Literal["ok", "wrong", "missing", "failed", "out_of_memory", "fell_back", "interrupted"]
EAGER = "eager"
HEADINGS = ("Backend", "First call", "Steady", "Speed-up", "Peak memory", "Error")


@dataclass(frozen=True)
class Row:
    """One backend's result. A figure is None if it was not measured; only `ok` and `wrong` rows have any."""

    backend: str
    status: Status = "ok"
    reason: str | None = None
    """Why the status is not `ok`."""
    first_call_s: float | None = None
    steady_ms: float | None = None
    steady_range_ms: tuple[float, float] | None = None
    """The fastest round and the slowest."""
    speedup: float | None = None
    """Eager's steady time over this one's. A wrong answer has none."""
    peak_bytes: int | None = None
    error: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def figures(self) -> list[str]:
        """First call, steady time, speed-up, peak memory and error, as they are shown."""
        return [
            "-" if self.first_call_s is None else duration(1e3 * self.first_call_s),
            "-" if self.steady_ms is None else f"{figure(self.steady_ms)} ms",
            "-" if self.speedup is None else f"{self.speedup:.2f}x",
            "-" if self.peak_bytes is None else byte_size(self.peak_bytes),
            "-" if self.error is None else f"{self.error:.1e}",
        ]

    @property
    def verdict(self) -> str:
        return "wrong answer" if self.status == "wrong" else self.status.replace("_", " ")


@dataclass(repr=False)
class Standings:
    """One row for each backend, eager's first. `standings["nbtune"]` is a row."""

    model: str
    device: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, backend: str) -> Row:
        return {row.backend: row for row in self.rows}[backend]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    @property
    def fastest(self) -> Row | None:
        """The fastest row among those that gave the right answer."""
        return min((row for row in self.rows if row.status == "ok"), key=lambda row: row.steady_ms or 0, default=None)

    def to_dict(self) -> dict[str, Any]:
        return redacted({"model": self.model, "device": self.device, "rows": as_json(self.rows), "notes": self.notes})

    def to_dataframe(self) -> DataFrame:
        import pandas

        return pandas.DataFrame(self.to_dict()["rows"]).set_index("backend")

    def __repr__(self) -> str:
        table = [HEADINGS, *((row.backend, *row.figures) for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        heading, *aligned = (
            "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]) for cells in table
        )
        lines = [f"{self.model} on {self.device}", heading]
        for row, figures in zip(self.rows, aligned, strict=True):
            remarks = [f"{row.verdict}: {row.reason}", *row.notes] if row.reason else list(row.notes)
            lines.append(figures if row.steady_ms else f"{row.backend:<{widths[0]}}  {remarks.pop(0)}")
            lines += [f"{'':<{widths[0]}}  {remark}" for remark in remarks]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        return str(find_view("comparison")(self))
