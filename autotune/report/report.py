"""What a compilation did and gained, as data and as plain text."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from autotune.report.precision import PrecisionReport
from autotune.report.views import find_view
from compiler.engine.settings import Fallback, PlanSummary
from compiler.ir.graph import Origin
from compiler.support.errors import UsageError
from compiler.support.event import Event
from compiler.support.file_kinds import PAGE
from compiler.support.files import replace_atomically
from compiler.support.redaction import redacted
from compiler.support.units import byte_size, counted, figure

if TYPE_CHECKING:
    from optuna import Study

    from autotune.config.chooser import Match

Mode = Literal["gpu", "cpu", "interpreter", "eager", "pending"]
"""What a call runs: generated kernels, the plan on ATen, the interpreter, the original model, or nothing yet."""

_ROWS = 10  # The most kernels or fallbacks that the text lists.
_WIDTH = 600


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel of the plan."""

    signature: str
    kind: str
    label: str
    sizes: dict[str, int]
    dtype: str
    count: int
    variant: str
    knobs: dict[str, int]
    origins: list[Origin]
    source: str
    """The generated Triton, or nothing where there is none."""
    time_us: float | None = None
    """One launch timed alone, now or when the config was tuned."""
    default_us: float | None = None


@dataclass(frozen=True)
class FleetReport:
    """The search on one kind of a cluster's GPUs. Times are of the plans alone, on made-up weights."""

    device: str
    workers: int
    trials: int = 0
    untuned_ms: float | None = None
    """The plans that the search began with. None if they were not timed."""
    tuned_ms: float | None = None
    """None where there is no measurable gain."""


@dataclass(frozen=True)
class ModuleReport:
    """One module of a job. Its times are those of all its calls in the run that was watched."""

    name: str
    mode: Mode
    calls: int
    eager_ms: float | None = None
    compiled_ms: float | None = None


@dataclass(repr=False)
class Report:
    """Times are milliseconds for one call on the example, and None where nothing was measured."""

    model: str
    device: str = ""
    mode: Mode = "pending"
    frozen: bool = False
    eager_ms: float | None = None
    compiled_ms: float | None = None
    speedup: float | None = None
    """Over eager under `no_grad`. None where there is no measurable gain."""
    speedup_range: tuple[float, float] | None = None
    """The least and the greatest ratio among the rounds."""
    slowdown: float | None = None
    """How many times slower than eager the compiled call was. None unless that was measurable."""
    untuned_ms: float | None = None
    """The call before this search."""
    tuning_gain: float | None = None
    """Over the plan that the search began with. None where there is no measurable gain."""
    error: float | None = None
    eager_error: float | None = None
    precision: list[PrecisionReport] = field(default_factory=list)
    """One for each graph whose layers were given formats."""
    triton_kernels: int = 0
    library_calls: int = 0
    prepared_bytes: int = 0
    eager_bytes: int | None = None
    """The most that one call holds at once, beside the weights and the inputs."""
    compiled_bytes: int | None = None
    """The same, with what a CUDA graph keeps between calls. None in training."""
    kernels: list[KernelReport] = field(default_factory=list)
    """The weightiest first."""
    fallbacks: list[Fallback] = field(default_factory=list)
    plans: list[PlanSummary] = field(default_factory=list)
    """Each kind of call that is compiled, the example's among them."""
    calls: dict[str, int] = field(default_factory=lambda: {"compiled": 0, "eager": 0})
    """The user's calls so far. One with graph breaks is compiled if any compiled graph ran."""
    events: list[Event] = field(default_factory=list)
    """Each compilation, and each cause of eager calls."""
    fusions: list[str] = field(default_factory=list)
    """The options that made a difference to the plan."""
    disabled: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    kernel_trials: int = 0
    model_trials: int = 0
    failed_trials: int = 0
    """Those of the trials that gave a reason in place of a time."""
    fleet: list[FleetReport] = field(default_factory=list)
    """One row for each kind of GPU, if the search ran on a cluster."""
    interrupted: bool = False
    config: str | None = None
    config_match: Match = "none"
    save_error: str | None = None
    """Why the results could not be written to the config."""
    compile_seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    """The parts of `compile_seconds`: eager, capture, narrow, plan, build, check and race."""
    builds: int = 0
    """Kernels that were built, for the plan or the search, because no cache held them."""
    search_seconds: float = 0.0
    studies: dict[str, Study] = field(default_factory=dict)
    """Optuna's studies, by kernel signature and by `model-<graph key>`."""
    modules: list[ModuleReport] = field(default_factory=list)
    """A job's modules."""
    outside_ms: float | None = None
    """What a job's run spends outside its modules."""

    @property
    def trials(self) -> int:
        return self.kernel_trials + self.model_trials

    def to_dict(self) -> dict[str, Any]:
        data = {item.name: as_json(getattr(self, item.name)) for item in fields(self) if item.name != "studies"}
        return redacted({**data, "trials": self.trials})

    @property
    def headline(self) -> str:
        if self.mode == "pending":
            return "not compiled yet: the first call supplies the inputs"
        if self.mode == "interpreter":
            return "runs in Triton's interpreter, which checks kernels and says nothing of speed"
        if self.mode == "eager":
            why = f", since compiled it was {self.slowdown:.2f}x slower" if self.slowdown else ""
            return "runs eagerly" + (f", {_ms(self.eager_ms)} a call" if self.eager_ms else "") + why
        if self.eager_ms is None or self.compiled_ms is None:
            return "compiled, not timed"
        times = f"{_ms(self.eager_ms)} eager, {_ms(self.compiled_ms)} compiled"
        if self.slowdown:
            return f"{self.slowdown:.2f}x slower than eager ({times})"
        return f"{self.speedup:.2f}x faster than eager ({times})" if self.speedup else f"no measurable gain ({times})"

    @property
    def memory(self) -> str:
        sides = {"eager": self.eager_bytes, "compiled": self.compiled_bytes}
        peaks = ", ".join(f"{byte_size(nbytes)} {side}" for side, nbytes in sides.items() if nbytes is not None)
        parts = [f"{peaks} at a call's peak"] if peaks else []
        if self.frozen and self.prepared_bytes and self.mode != "eager":  # Otherwise they are made within each call.
            parts.append(f"{byte_size(self.prepared_bytes)} of repacked weights")
        return "; ".join(parts)

    def __repr__(self) -> str:
        title = f"{self.model} on {self.device}" if self.device else self.model
        lines = [f"{title}: {self.headline}"]
        for heading, rows in self._sections().items():
            lines += [f"  {'' if index else heading:<10}{row}" for index, row in enumerate(rows)]
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of any subclass is a plain report: a snapshot that holds no model."""
        return Report, tuple(getattr(self, item.name) for item in fields(self))

    def _repr_html_(self) -> str:
        return str(find_view("card")(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML page that needs no other file."""
        if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"A report is saved as a page. Give a path such as 'report.html', not {path!r}.")
        page = find_view("page")(redacted(self)).encode(errors="replace")
        try:
            replace_atomically(Path(path).expanduser(), page, PAGE)
        except OSError as error:
            raise UsageError(f"Could not save {path}: {error.strerror or error}. Give another path.") from None

    def explore(self) -> Any:
        """Widgets to see each kernel's trials, time another knob or fusion, and keep it in the config."""
        raise UsageError(
            "This report has no compiled model behind it. Keep the model in a variable, and use its report."
        )

    def retire(self) -> None:
        """Ends its explorer, when another model takes this one's name."""

    def _sections(self) -> dict[str, list[str]]:
        calls = self.calls
        use = {
            "Calls": [f"{calls['compiled']} compiled, {calls['eager']} eager"] if any(calls.values()) else [],
            "Events": _first([_event_row(event) for event in notable(self.events)]),
        }
        if self.mode == "pending":
            return {**use, "Notes": self.notes}
        in_use = self.mode != "eager"
        checked = self.error is not None and self.eager_error is not None
        fallbacks = [f"{item.kind}: {item.op} at {item.where or '?'}: {item.reason}" for item in self.fallbacks]
        outside = [] if self.outside_ms is None else [f"outside them: {_ms(self.outside_ms)}"]
        return {
            "Modules": [*_first([_module_row(each) for each in self.modules]), *outside],
            "Error": [f"{self.error:.1e} (eager's own is {self.eager_error:.1e})"] if checked else [],
            "Precision": _first([f"{each.inputs}: {each.summary}" for each in self.precision]) * in_use,
            "Launches": [f"{self.triton_kernels} generated kernels, {self.library_calls} library calls"] * in_use,
            "Plans": _first([_plan_row(plan) for plan in self.plans]) if len(self.plans) > 1 else [],
            **use,
            "Memory": [self.memory] if self.memory else [],
            "Kernels": _first([_kernel_row(kernel) for kernel in self.kernels]) * in_use,
            "Fallbacks": _first(fallbacks) or ["none"],
            "Disabled": [", ".join(self.disabled)] if self.disabled else [],
            "Search": [self._search_row()] if self.trials else [],
            "Fleet": [_fleet_row(kind) for kind in self.fleet],
            "Config": [f"{self.config} (match: {self.config_match})"] if self.config else [],
            "Notes": _first(self.notes),
        }

    def _search_row(self) -> str:
        gain = f"{self.tuning_gain:.2f}x faster than before it" if self.tuning_gain else "no measurable gain from it"
        counts = f"{self.kernel_trials} kernel and {self.model_trials} model trials in {self.search_seconds:.0f} s"
        return counts if self.fleet else f"{counts}; {gain}"


def merged_kernels(uses: Iterable[KernelReport]) -> list[KernelReport]:
    """One for each signature, the weightiest first."""
    kernels: dict[str, KernelReport] = {}
    for kernel in uses:
        if same := kernels.get(kernel.signature):
            kernel = replace(same, count=same.count + kernel.count, origins=same.origins + kernel.origins)
        kernels[kernel.signature] = kernel
    return sorted(kernels.values(), key=lambda kernel: -kernel.count * (kernel.time_us or 0.0))


def notable(events: list[Event]) -> list[Event]:
    """The commonest causes of eager calls, and then the latest compilations. A lone compilation is no news."""
    eager = sorted((each for each in events if each.kind == "eager"), key=lambda each: -each.count)
    compiled = [each for each in reversed(events) if each.kind == "compiled"]
    return eager + compiled if len(compiled) > 1 else eager


def _module_row(module: ModuleReport) -> str:
    row = f"{module.name}: {counted(module.calls, 'call')}"
    if module.mode == "eager":
        return f"{row}, runs eagerly" + (f", {_ms(module.eager_ms)}" if module.eager_ms else "")
    is_timed = module.eager_ms is not None and module.compiled_ms is not None
    return f"{row}, {_ms(module.eager_ms or 0)} to {_ms(module.compiled_ms or 0)}" if is_timed else row


def _fleet_row(kind: FleetReport) -> str:
    row = f"{kind.workers} x {kind.device}: {kind.trials} trials"
    if kind.untuned_ms is None:
        return row
    after = f" to {_ms(kind.tuned_ms)}" if kind.tuned_ms else ", no measurable gain"
    return f"{row}, {_ms(kind.untuned_ms)}{after}"


def _plan_row(plan: PlanSummary) -> str:
    return f"{plan.inputs}: {plan.triton_kernels} generated kernels, {plan.library_calls} library calls"


def _event_row(event: Event) -> str:
    inputs = f" [{event.inputs}]" if event.inputs else ""
    return f"{event.count} x {event.kind}{inputs}, {figure(event.seconds)} s: {event.reason}"


def _kernel_row(kernel: KernelReport) -> str:
    sizes = " ".join(f"{name}={size}" for name, size in kernel.sizes.items())
    time = f", {kernel.time_us:.1f} us" if kernel.time_us else ""
    return f"{kernel.count} x {kernel.label} [{sizes}]: {kernel.variant}{time}"


def _first(rows: list[str]) -> list[str]:
    shown = [row if len(row) <= _WIDTH else f"{row[:_WIDTH]}..." for row in rows[:_ROWS]]
    return shown if len(rows) <= _ROWS else [*shown, f"and {len(rows) - _ROWS} more in report.to_dict()"]


def _ms(value: float) -> str:
    return f"{figure(value)} ms"


def as_json(value: Any) -> Any:
    """A copy in strict JSON's types, which have no infinity."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
