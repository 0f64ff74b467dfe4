"""A run's results as text."""

import statistics
from collections import Counter
from typing import Any

from compiler.support.units import figure

Entry = dict[str, Any]

_COLUMNS = {
    "eager": "eager_ms",
    "inductor": "inductor_ms",
    "default": "default_ms",
    "nbtune": "nbtune_ms",
    "replay": "replay_ms",
    "guards": "guard_ms",
    "gain": "gain",
    "error": "error",
    "eager's": "eager_error",
    "kernels": "triton_kernels",
    "library": "library_calls",
    "trials": "trials",
    "first s": "first_call_seconds",
    "search s": "search_seconds",
}
_PROFILE_ROWS = 8


def table(entries: dict[str, Entry]) -> str:
    gains = {name: gain for name, entry in entries.items() if (gain := _gain(entry))}
    rows = [["ms a call", *_COLUMNS]]
    for name, entry in entries.items():
        figures = entry | {"gain": gains.get(name)}
        rows.append([name, *(_cell(figures.get(key)) for key in _COLUMNS.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    if gains:
        lines.append(
            f"Gain over Inductor, geometric mean of {len(gains)}: {statistics.geometric_mean(gains.values()):.2f}x"
        )
    return "\n".join(lines)


def details(entry: Entry) -> list[str]:
    lines = [f"note: {note}" for note in entry.get("notes", ())]
    if kinds := Counter((fallback["kind"], fallback["op"]) for fallback in entry.get("fallbacks", ())):
        lines.append("fallbacks: " + ", ".join(f"{count} x {op} ({kind})" for (kind, op), count in kinds.items()))
    for name in ("cold", "warm", "rerun", "saved"):
        if start := entry.get(name):
            phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in start["phase_seconds"].items())
            lines.append(f"{name} start: {start['seconds']:.1f} s ({phases}), {start['builds']} builds")
    if "cold" in entry and "inductor_first_call_seconds" in entry:
        lines.append(f"Inductor's cold start: {entry['inductor_first_call_seconds']:.1f} s")
    if memory := entry.get("memory"):
        peaks = (f"{name} {peak['peak_mb']:.0f} of {peak['limit_mb']:.0f}" for name, peak in _peaks(entry).items())
        lines.append(f"peak MB: eager {memory['eager_mb']:.0f}, {', '.join(peaks)}")
    if profile := entry.get("profile"):
        share = "an unknown share" if profile["unsupported_share"] is None else f"{profile['unsupported_share']:.1%}"
        lines.append(f"{profile['total_us']:.0f} us in kernels, {share} in unsupported ops")
        lines += [
            f"{row['us']:9.1f} us {row['count']:5g} x {row['name'][:60]}" for row in profile["kernels"][:_PROFILE_ROWS]
        ]
    return lines


def problems(entry: Entry) -> list[str]:
    """What makes the run fail."""
    return faults(entry) + [
        f"{name} takes too much memory" for name, peak in _peaks(entry).items() if not peak["within"]
    ]


def faults(entry: Entry) -> list[str]:
    """What makes its times worthless."""
    found = [f"{measurement} failed: {reason}" for measurement, reason in entry.get("failures", {}).items()]
    wrong = {"default": entry.get("default_problem"), entry.get("plan", "default"): entry.get("problem")}
    return found + [f"the {plan} plan is wrong: {problem}" for plan, problem in wrong.items() if problem]


def _peaks(entry: Entry) -> dict[str, Entry]:
    return {name: peak for name, peak in entry.get("memory", {}).items() if isinstance(peak, dict)}


def _gain(entry: Entry) -> float | None:
    """The speed-up over Inductor. None if either was not timed, or the answer was wrong."""
    usable = entry["inductor_ms"] and entry["nbtune_ms"] and not entry.get("problem")
    return entry["inductor_ms"] / entry["nbtune_ms"] if usable else None


def _cell(value: float | None) -> str:
    return "-" if value is None else figure(value)
