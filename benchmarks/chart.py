"""Draws a results file's gains over Inductor."""

import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_BARS = (("nbtune_ms", "tuned", "#1f6fb2", -0.2), ("default_ms", "default plan", "#a9c9e6", 0.2))


def draw(results: Path, chart: Path) -> None:
    data = json.loads(results.read_bytes())
    entries = {name: entry for name, entry in data["workloads"].items() if entry["inductor_ms"] and entry["nbtune_ms"]}
    names = sorted(entries, key=lambda name: entries[name]["nbtune_ms"] / entries[name]["inductor_ms"])
    figure = Figure(figsize=(7.5, 1 + 0.42 * len(names)), facecolor="white", layout="constrained")
    axes = figure.subplots()
    for key, label, colour, shift in _BARS:
        gains = [entries[name]["inductor_ms"] / entries[name][key] for name in names]
        bars = axes.barh([row + shift for row in range(len(names))], gains, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="#444444", linewidth=1, linestyle="--", label="torch.compile")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel(f"Times faster than torch.compile on {data['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nbtune"}):  # Small, and the same each time.
        figure.savefig(chart, metadata={"Date": None})
