"""What became of one model, and of all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Outcome:
    name: str
    status: Literal["right", "wrong", "crashed", "skipped"]
    """A model is skipped if it cannot be built, or does not run eagerly."""
    problem: str | None = None
    graphs: int = 0
    one_graph: bool = False
    frozen: bool = False
    """Whether its weights are folded, as was asked."""
    ops: int = 0
    """Those that each call runs, views aside."""
    generated_ops: int = 0
    kernels: int = 0
    """Distinct generated kernels, each of which takes a build."""
    error: float | None = None
    eager_error: float | None = None
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def failures(self) -> list[dict[str, str]]:
        return [each for each in self.fallbacks if each["kind"] == "failed"]

    def __str__(self) -> str:
        start = f"{self.name:<46} {self.status:<7}"
        if self.status in ("crashed", "skipped"):
            return f"{start} {self.problem}"
        graphs = "one graph" if self.one_graph else f"{self.graphs} fragments" if self.graphs else "eager"
        share = f"{self.generated_ops / self.ops:.0%}" if self.ops else "-"
        lines = [f"{start} {graphs:<12} {share:>4} generated {self.seconds:5.1f} s", *filter(None, [self.problem])]
        told = self.failures if self.one_graph else self.fallbacks
        lines += [f"{each['kind']}: {each['op']} at {each['where']}: {each['reason']}" for each in told[:3]]
        lines += self.notes if self.one_graph and not self.frozen else []
        return "\n    ".join(lines)


def totals(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    tried = [each for each in outcomes if each.status != "skipped"]
    shares = [each.generated_ops / max(each.ops, 1) for each in tried]
    left = ({each["op"] for each in outcome.fallbacks if each["kind"] == "unsupported"} for outcome in tried)
    return {
        "tried": len(tried),
        "skipped": len(outcomes) - len(tried),
        "right": sum(each.status == "right" for each in tried),
        "no_failed_fallback": sum(each.status != "crashed" and not each.failures for each in tried),
        "one_graph": sum(each.one_graph for each in tried),
        "frozen": sum(each.frozen for each in tried),
        "mean_generated_share": sum(shares) / max(len(shares), 1),
        "unsupported": dict(Counter(op for ops in left for op in ops).most_common()),
    }


def summary(outcomes: Sequence[Outcome]) -> str:
    total = totals(outcomes)
    lines = [f"{total['tried']} models tried, {total['skipped']} skipped."]
    for key in ("right", "no_failed_fallback", "one_graph", "frozen"):
        lines.append(f"{key.replace('_', ' '):<20} {total[key]:>4} {total[key] / max(total['tried'], 1):5.0%}")
    lines.append(f"{'ops generated, mean':<25} {total['mean_generated_share']:5.0%}")
    if total["unsupported"]:
        counts = ", ".join(f"{op} ({count})" for op, count in total["unsupported"].items())
        lines.append(f"Left to torch, in so many models: {counts}")
    return "\n".join(lines)
