"""Two results for the same thing become one. Every rule is commutative, associative and idempotent."""

import json
from dataclasses import replace

from autotune.config.codec import encode
from autotune.config.entries import Entry, GraphEntry, KernelEntry, fastest

_POOLED_FIELDS = ("best_us", "tried", "finished", "spent_s", "budget_s")


def merge_kernels(first: KernelEntry, second: KernelEntry) -> KernelEntry:
    return replace(
        min(first, second, key=_rank),
        best=fastest(first.best + second.best),
        tried=first.tried | second.tried,
        finished=first.finished or second.finished,
        spent_s=max(first.spent_s, second.spent_s),
        budget_s=max(first.budget_s, second.budget_s),
    )


def merge_graphs(first: GraphEntry, second: GraphEntry) -> GraphEntry:
    # Options and picks were timed together, so they are never mixed.
    return replace(
        min(first, second, key=_rank),
        tried=first.tried | second.tried,
        finished=first.finished or second.finished,
        budget_s=max(first.budget_s, second.budget_s),
    )


def _rank(entry: Entry) -> tuple[float, str]:
    """Sort key: time, then the fields that a merge leaves unchanged, so that the order of merges cannot matter."""
    kept = {name: value for name, value in encode(entry).items() if name not in _POOLED_FIELDS}
    return entry.time_us, json.dumps(kept, sort_keys=True)
