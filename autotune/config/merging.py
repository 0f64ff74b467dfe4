"""Two results for the same thing become one. Every rule is commutative, associative and idempotent."""

import json
from dataclasses import replace
from typing import Any, TypeVar

from autotune.config.codec import encode
from autotune.config.entries import Entry, GraphEntry, KernelEntry, fastest

E = TypeVar("E", KernelEntry, GraphEntry)

_POOLED_FIELDS = ("best_us", "tried", "finished", "spent_s", "budget_s")


def merge(first: E, second: E) -> E:
    """The faster one, with the progress of both. A graph's options and picks were timed together, and never mix."""
    pooled: dict[str, Any] = {
        "tried": first.tried | second.tried,
        "finished": first.finished or second.finished,
        "budget_s": max(first.budget_s, second.budget_s),
    }
    if isinstance(first, KernelEntry):
        pooled |= {"best": fastest(first.best + second.best), "spent_s": max(first.spent_s, second.spent_s)}
    return replace(min(first, second, key=_rank), **pooled)


def _rank(entry: Entry) -> tuple[float, str]:
    """Sort key: time, then the fields that a merge leaves unchanged, so that the order of merges cannot matter."""
    kept = {name: value for name, value in encode(entry).items() if name not in _POOLED_FIELDS}
    return entry.time_us, json.dumps(kept, sort_keys=True)
