"""A profile, as data and as plain text."""

from __future__ import annotations

import os
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.profiling.peaks import Peaks
from autotune.profiling.tables import KernelRow, LineRow, ModuleRow, Row
from autotune.profiling.verdict import Verdict
from autotune.report.views import find_view
from compiler.support.errors import UsageError
from compiler.support.file_kinds import PAGE, TRACE, FileKind
from compiler.support.files import as_path, replace_atomically
from compiler.support.redaction import redacted
from compiler.support.source_files import short_name
from compiler.support.units import byte_size, duration

if TYPE_CHECKING:
    import pandas

_ROWS = 8  # Of each table, in the text.
_NOTABLE_SETUP_MS = 1.0


@dataclass(repr=False)
class Profile:
    """Where one call's time and memory go. The `ms` of the rows in each table sum to the profile's."""

    name: str
    device: str
    compiled: bool
    ms: float
    """The wall time of one warm call with no profiler on, or of the single run of code that cannot be repeated."""
    traced_ms: float
    """The same under the profiler."""
    peak_bytes: int
    """The most that the call held at once beside weights and inputs, with what its CUDA graph keeps."""
    lines: list[LineRow]
    modules: list[ModuleRow]
    kernels: list[KernelRow]
    roofline: list[KernelRow]
    """The kernels whose work is known, with a row for each size of problem."""
    peaks: Peaks
    verdict: Verdict
    notes: list[str] = field(default_factory=list)
    eager: Profile | None = None
    """The original's profile, if this is a compiled model's."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The lines of each file in `lines`, as they were. Those outside the code that ran are empty."""
    packed_trace: bytes = b""
    setup_ms: float = 0.0
    """What a magic's code took before the profiled call. It is no part of `ms`."""

    @property
    def launches(self) -> int:
        return sum(row.launches for row in self.kernels)

    @property
    def waiting_ms(self) -> float:
        """The time in which no kernel ran."""
        return sum(row.waiting_ms for row in self.kernels)

    @property
    def backward_ms(self) -> float:
        return self.modules[0].backward_ms

    @property
    def optimizer_ms(self) -> float:
        return self.modules[0].optimizer_ms

    @property
    def phases(self) -> str:
        """A training step's backward and optimiser times, in words. Empty for other calls."""
        times = {"the backward pass": self.backward_ms, "the optimiser": self.optimizer_ms}
        return " and ".join(f"{duration(ms)} in {name}" for name, ms in times.items() if ms)

    @property
    def setup(self) -> str:
        """A sentence on `setup_ms`. Empty if that is negligible."""
        words = f"The code before the call ran once, for {duration(self.setup_ms)}, and is left out."
        return f"{words} To profile it too, add --once." if self.setup_ms >= _NOTABLE_SETUP_MS else ""

    @property
    def allocated_bytes(self) -> int:
        return sum(row.allocated_bytes for row in self.kernels)

    def to_dict(self) -> dict[str, Any]:
        names = ("name", "device", "compiled", "ms", "traced_ms", "setup_ms", "waiting_ms", "launches")
        data = {
            **{
                name: getattr(self, name)
                for name in (*names, "allocated_bytes", "peak_bytes", "backward_ms", "optimizer_ms")
            },
            **{f"{by}s": self._records(by) for by in ("line", "module", "kernel")},
            "verdict": {**asdict(self.verdict), "name": self.verdict.name},
            "peaks": self.peaks._asdict(),
            "notes": list(self.notes),
            "eager": self.eager and self.eager.to_dict(),
        }
        return redacted(data)

    def to_dataframe(self, by: str = "kernel") -> pandas.DataFrame:
        """One row for each "line", "module" or "kernel"."""
        import pandas

        return pandas.DataFrame(self._records(by))

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the traced call as JSON, which ui.perfetto.dev and chrome://tracing open."""
        _write(as_path(path, "trace.json"), zlib.decompress(self.packed_trace), TRACE)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page that needs nothing else."""
        if (file := as_path(path, "profile.html")).suffix.lower() not in (".html", ".htm"):
            raise UsageError("A profile is saved as a page: end the name with .html. For a trace, use export_trace.")
        _write(file, find_view("profile")(self, page=True).encode(errors="replace"), PAGE)

    def _repr_html_(self) -> str:
        return str(find_view("profile")(self))

    def __repr__(self) -> str:
        lines = [
            (row, f"{short_name(row.file)}:{row.line}  {row.code}" if row.file else "(within torch and nbtune)")
            for row in self.lines
        ]
        modules = [(row, f"{row.module} ({row.kind})") for row in self.modules if row.module and row.launches]
        sections = {
            "Eager": [self.eager._summary()] if self.eager else [],
            "Training": [self.phases] if self.phases else [],
            "Set-up": [self.setup] if self.setup else [],
            "Verdict": [self.verdict.reason],
            "Try": self.verdict.advice,
            "Lines": self._slowest(lines),
            "Modules": self._slowest(modules),
            "Kernels": self._slowest(
                [(row, f"{row.launches} x " * bool(row.launches) + row.kernel) for row in self.kernels]
            ),
            "Notes": self.notes,
        }
        text = [f"{self.name}{', compiled,' * self.compiled} on {self.device}: {self._summary()}"]
        for heading, rows in sections.items():
            text += [f"  {'' if index else heading:<9}{row}" for index, row in enumerate(rows)]
        return "\n".join(text)

    def _summary(self) -> str:
        figures = f"{self.launches} launches, {byte_size(self.peak_bytes)} at the peak"
        return f"{duration(self.ms)}, {self.verdict.name} ({figures})"

    def _slowest(self, rows: Sequence[tuple[Row, str]]) -> list[str]:
        ordered = sorted(rows, key=lambda pair: -pair[0].ms)
        shown = [
            f"{row.ms / self.ms:4.0%} {duration(row.ms):>9} {byte_size(row.allocated_bytes):>8}  {label[:80]}"
            for row, label in ordered[:_ROWS]
        ]
        return shown + [f"and {len(rows) - _ROWS} more in to_dataframe()"] * (len(rows) > _ROWS)

    def _records(self, by: str) -> list[dict[str, Any]]:
        tables: dict[str, Sequence[Row]] = {"line": self.lines, "module": self.modules, "kernel": self.kernels}
        if not isinstance(by, str) or by not in tables:
            raise UsageError(f"by is {by!r}. Use 'line', 'module' or 'kernel'.")
        # What a row is comes before its figures.
        return [dict.fromkeys(row.__match_args__) | asdict(row) | {"share": row.ms / self.ms} for row in tables[by]]


def _write(path: Path, data: bytes, kind: FileKind) -> None:
    try:
        replace_atomically(path, data, kind)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from None
