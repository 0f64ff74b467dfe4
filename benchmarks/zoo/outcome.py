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
    sizes: list[str] = field(default_factory=list)
    """The inputs of its calls at further sizes."""
    traces: int = 0
    """How many of those calls were traced."""
    eager_calls: int = 0
    unpadded: list[str] = field(default_factory=list)
    """The ops that keep a dimension from being padded."""
    error: float | None = None
    eager_error: float | None = None
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def failures(self) -> list[dict[str, str]]:
        return [each for each in self.fallbacks if each["kind"] == "failed"]

    @property
    def one_trace(self) -> bool:
        """Whether one, after the first size's, had all further sizes run compiled."""
        return self.traces == 1 and not self.eager_calls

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
        if self.sizes and not self.one_trace:
            lines.append(f"of {len(self.sizes)} further sizes, {self.traces} were traced and {self.eager_calls} eager")
        lines += [f"not padded: {', '.join(self.unpadded)}"] if self.unpadded else []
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
        "three_sizes": sum(bool(each.sizes) for each in tried),
        "one_trace": sum(each.one_trace for each in tried),
        "unpadded_dimension": sum(bool(each.unpadded) for each in tried),
        "unpadded": dict(Counter(op for each in tried for op in each.unpadded).most_common()),
        "mean_generated_share": sum(shares) / max(len(shares), 1),
        "unsupported": dict(Counter(op for ops in left for op in ops).most_common()),
    }


def summary(outcomes: Sequence[Outcome]) -> str:
    total = totals(outcomes)
    lines = [f"{total['tried']} models tried, {total['skipped']} skipped."]
    for key in ("right", "no_failed_fallback", "one_graph", "frozen", "three_sizes", "one_trace", "unpadded_dimension"):
        lines.append(f"{key.replace('_', ' '):<20} {total[key]:>4} {total[key] / max(total['tried'], 1):5.0%}")
    lines.append(f"{'ops generated, mean':<25} {total['mean_generated_share']:5.0%}")
    for key, heading in (("unsupported", "Left to torch"), ("unpadded", "Not padded")):
        if counts := ", ".join(f"{op} ({count})" for op, count in total[key].items()):
            lines.append(f"{heading}, in so many models: {counts}")
    return "\n".join(lines)
