"""`python -m benchmarks.tables`: rewrites the tables and the chart of docs/performance.md from benchmarks/results/."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import chart
from benchmarks.summary import Entry, faults
from benchmarks.workloads import OTHER_WORKLOADS, WORKLOADS

_ROOT = Path(__file__).parents[1]
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


class Column(NamedTuple):
    value: Callable[[Entry], Any]
    template: str

    def cell(self, entry: Entry) -> str:
        return self.template.format(self.value(entry))


class Table(NamedTuple):
    file: str
    columns: dict[str, Column]
    workloads: Collection[str] | None = None
    """The rows to show, if not all. One that lacks a column's figure is left out."""


def _field(key: str, template: str = "{:#.3g}") -> Column:
    return Column(lambda entry: entry[key], template)


def _within(part: str, key: str, template: str = "{:#.3g}") -> Column:
    return Column(lambda entry: entry[part][key], template)


def _ratio(numerator: str, denominator: str) -> Column:
    return Column(lambda entry: entry[numerator] / entry[denominator], "{:.2f}x")


def _seconds(start: str) -> Column:
    return _within(start, "seconds", "{:.1f}")


def _peak(*phases: str) -> Column:
    return Column(lambda entry: max(entry["memory"][phase]["peak_mb"] for phase in phases), "{:.0f}")


_SPEED = {
    "Eager": _field("eager_ms"),
    "Inductor": _field("inductor_ms"),
    "Default plan": _field("default_ms"),
    "Tuned": _field("nbtune_ms"),
    "Default over Inductor": _ratio("inductor_ms", "default_ms"),
    "Tuned over Inductor": _ratio("inductor_ms", "nbtune_ms"),
}
_FROZEN = _SPEED | {
    "Latency": _field("nbtune_latency_ms"),
    "Error": _field("error", "{:.1e}"),
    "Eager's error": _field("eager_error", "{:.1e}"),
}
_UNFROZEN_ALONE = {"Eager": _SPEED["Eager"], "Default plan": _SPEED["Default plan"], "Guards": _field("guard_ms")}
_BANDWIDTH = {
    "Eager": _field("eager_ms"),
    "A copy": _field("copy_ms"),
    "nbtune": _field("nbtune_ms"),
    "Share of the copy's bandwidth": Column(lambda entry: entry["copy_ms"] / entry["nbtune_ms"], "{:.0%}"),
}
_STARTUP = {
    "Inductor, cold": _field("inductor_first_call_seconds", "{:.1f}"),
    "Cold": _seconds("cold"),
    "Warm": _seconds("warm"),
    "Capture, of warm": Column(lambda entry: entry["warm"]["phase_seconds"]["capture"], "{:.1f}"),
    "Again": _seconds("rerun"),
    "Saved": _seconds("saved"),
}
_TUNING = {
    "Budget, s": _field("budget", "{:g}"),
    "Search, s": _field("search_seconds", "{:.1f}"),
    "Trials": _field("trials", "{}"),
    "Of single kernels": _field("kernel_trials", "{}"),
    "Over the default plan": _ratio("default_ms", "nbtune_ms"),
}
_MEMORY = {
    "Eager": Column(lambda entry: entry["memory"]["eager_mb"], "{:.0f}"),
    "A call": _peak("default_call", "tuned_call"),
    "Compiling": _peak("compile"),
    "Tuning": _peak("tuning"),
    "Limit of those two": Column(lambda entry: entry["memory"]["compile"]["limit_mb"], "{:.0f}"),
}
_TRAINING = {
    "Eager": _field("eager_ms"),
    "Inductor": _field("inductor_ms"),
    "Whole step": _field("nbtune_ms"),
    "Model alone": _field("model_ms"),
    "Step over Inductor": _ratio("inductor_ms", "nbtune_ms"),
    "Model over Inductor": _ratio("inductor_ms", "model_ms"),
    "Loss gap": _field("loss_gap", "{:.1e}"),
}
_TRAINING_MEMORY = {
    heading: _field(f"{part}_peak_mb", "{:.0f}")
    for heading, part in {
        "Eager": "eager",
        "Inductor": "inductor",
        "Whole step": "nbtune",
        "Model alone": "model",
        "Compiling the step": "nbtune_compiling",
    }.items()
}
_PRECISION = {
    "Precision": _field("precision", "{}"),
    "16 bits": _field("full_ms", "{:.4g}"),
    "Narrow": _field("nbtune_ms", "{:.4g}"),
    "Gain": _field("gain", "{:.2f}x"),
    "Error": _field("error", "{:.2g}"),
    "torchao": _field("torchao_ms", "{:.4g}"),
    "Over torchao": _ratio("torchao_ms", "nbtune_ms"),
}
_QUALITY = {
    "Narrow layers": Column(lambda entry: f"{entry['narrow_layers']} of {entry['layers']}", "{}"),
    "Error on the example": _field("example_error", "{:.3f}"),
    "Worst on others": _field("error", "{:.3f}"),
    "Perplexity": Column(lambda entry: f"{entry['perplexity']:.2f}" if "perplexity" in entry else "", "{}"),
}
_GENERATION = {
    "Eager": _field("eager_tokens_per_s", "{:.0f}"),
    "Inductor": _field("inductor_tokens_per_s", "{:.0f}"),
    "Tuned": _field("nbtune_tokens_per_s", "{:.0f}"),
    "Untuned": _field("untuned_tokens_per_s", "{:.0f}"),
    "Not frozen": _field("unfrozen_tokens_per_s", "{:.0f}"),
    "Top-p": _field("top_p_tokens_per_s", "{:.0f}"),
    "Over Inductor": _ratio("nbtune_tokens_per_s", "inductor_tokens_per_s"),
    "First token, ms": _field("nbtune_first_token_ms", "{:.1f}"),
    "Inductor's, ms": _field("inductor_first_token_ms", "{:.1f}"),
    "Peak, MB": _field("nbtune_peak_mb", "{:.0f}"),
    "Inductor's, MB": _field("inductor_peak_mb", "{:.0f}"),
}
_GENERATION_UNTUNED = {name: column for name, column in _GENERATION.items() if name not in ("Tuned", "Not frozen")}
_SIZES = {
    "Eager": _field("eager_ms"),
    "Inductor": _field("inductor_ms"),
    "nbtune": _field("nbtune_ms"),
    "With `up_to`": _within("up_to", "ms"),
    "Over Inductor": _ratio("inductor_ms", "nbtune_ms"),
    "Inductor's first 600, s": _field("inductor_cold_seconds"),
    "nbtune's first 600, s": _field("nbtune_cold_seconds"),
    "Stalls": _field("nbtune_stalls", "{}"),
    "Stalls with `up_to`": _within("up_to", "stalls", "{}"),
}
_PICTURE = {
    "Eager": _field("eager_seconds"),
    "Inductor": _field("inductor_default_seconds"),
    "With CUDA graphs": _field("inductor_reduce-overhead_seconds"),
    "Untuned": _field("cold_seconds"),
    "Tuned": _field("tuned_seconds"),
    "Over Inductor": _ratio("inductor_reduce-overhead_seconds", "tuned_seconds"),
}
_FIRST_PICTURE = {
    "Cold": _field("cold_first_seconds", "{:.1f}"),
    "Warm": _field("warm_first_seconds", "{:.1f}"),
    "Capture, of warm": _within("warm_phase_seconds", "capture", "{:.1f}"),
}
TABLES = {
    "pipeline": Table("h100-pipeline.json", _PICTURE),
    "pipeline-startup": Table("h100-pipeline.json", _FIRST_PICTURE),
    "frozen": Table("h100.json", _FROZEN, WORKLOADS),
    "other": Table("h100.json", _FROZEN, OTHER_WORKLOADS),
    "field": Table("h100-field.json", _FROZEN),
    "field-unfrozen": Table("h100-field-unfrozen.json", _UNFROZEN_ALONE),
    "field-memory": Table("h100-field.json", _MEMORY),
    "bandwidth": Table("h100-bandwidth.json", _BANDWIDTH),
    "max-autotune": Table("h100-max-autotune.json", _SPEED),
    "unfrozen": Table("h100-unfrozen.json", _SPEED | {"Guards": _field("guard_ms")}),
    "startup": Table("h100-startup.json", _STARTUP),
    "tuning": Table("h100.json", _TUNING),
    "memory": Table("h100.json", _MEMORY),
    "sizes": Table("h100-sizes.json", _SIZES),
    "training": Table("h100-training.json", _TRAINING),
    "training-memory": Table("h100-training.json", _TRAINING_MEMORY),
    "precision": Table("h100-precision.json", _PRECISION, ("sd3-dit-1024px", "vit-b-b32", "qwen3-0.6b-4k")),
    "precision-generation": Table("h100-precision.json", _PRECISION, ("llama-8b-8bit", "llama-8b-int4")),
    "quality": Table("quality.json", _QUALITY),
    "generation": Table("h100-generation.json", _GENERATION),
    "generation-untuned": Table("h100-generation.json", _GENERATION_UNTUNED, ("llama-1b-b32", "whisper-base")),
}


def render(table: Table, results: Path) -> str:
    """The table as Markdown, followed by its geometric means and by what it was measured on."""
    device, entries = _read(table, results)
    lines, shown = [f"| Workload | {' | '.join(table.columns)} |", "|---" * (1 + len(table.columns)) + "|"], []
    for name, entry in entries.items():
        try:
            lines.append(f"| `{name}` | {' | '.join(column.cell(entry) for column in table.columns.values())} |")
        except (KeyError, TypeError):
            continue
        shown.append(entry)
    if not shown:
        raise SystemExit(f"No workload in {table.file} has all of: {', '.join(table.columns)}. Measure one.")
    means = [
        f"**{statistics.geometric_mean(map(column.value, shown)):.2f}x**" if column.template.endswith("x") else ""
        for column in table.columns.values()
    ]
    if any(means) and len(shown) > 1:
        lines.append(f"| Geometric mean | {' | '.join(means)} |")
    return "\n".join([*lines, "", f"{device}; {_sources(shown)}.", ""])


def _sources(entries: list[Entry]) -> str:
    commits = defaultdict[str, set[str]](set)
    for entry in entries:
        commits["torch {torch}, Triton {triton}".format_map(entry["versions"])].add(entry["commit"])
    return "; ".join(f"{versions}, commit {' or '.join(sorted(each))}" for versions, each in sorted(commits.items()))


def render_headline(results: Path) -> str:
    """The gains over Inductor of the two main tables, apart and together."""
    ten, fourteen = (_read(TABLES[name], results)[1] for name in ("frozen", "field"))
    groups = {"The ten": ten, "The fourteen": fourteen, f"All {len(ten | fourteen)}": ten | fourteen}
    lines = ["| Models | Untuned | Tuned | The worst, untuned | The worst, tuned |", "|---|---|---|---|---|"]
    for title, entries in groups.items():
        columns = _SPEED["Default over Inductor"], _SPEED["Tuned over Inductor"]
        gains = [{name: column.value(entry) for name, entry in entries.items()} for column in columns]
        means = (f"**{statistics.geometric_mean(each.values()):.2f}x**" for each in gains)
        worst = (f"{min(each.values()):.2f}x (`{min(each, key=each.__getitem__)}`)" for each in gains)
        lines.append(f"| {' | '.join([title, *means, *worst])} |")
    return "\n".join([*lines, ""])


def _read(table: Table, results: Path) -> tuple[str, dict[str, Entry]]:
    """The device, and the table's entries."""
    data = json.loads((results / table.file).read_bytes())
    entries = {name: each for name, each in data["workloads"].items() if not table.workloads or name in table.workloads}
    for name, entry in entries.items():
        if found := faults(entry):
            raise SystemExit(f"{table.file}, {name}: {found[0]}. Measure it again.")
    return data["device"], entries


def update(page: Path, results: Path) -> None:
    """Replace the text between each `<!-- table: NAME -->` and the next `<!-- end -->`."""

    def rewritten(marked: re.Match[str]) -> str:
        table = render_headline(results) if marked[2] == "headline" else render(TABLES[marked[2]], results)
        return marked[1] + table + marked[3]

    page.write_text(_MARKED.sub(rewritten, page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    update(_ROOT / "docs" / "performance.md", _ROOT / "benchmarks" / "results")
    chart.draw(_ROOT / "benchmarks" / "results" / "h100.json", _ROOT / "docs" / "speed.svg")
