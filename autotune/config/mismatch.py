"""Says why a config that the user gave has nothing for their model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.config.entries import graph_family
from autotune.config.errors import printable
from autotune.config.store import default_path

if TYPE_CHECKING:
    from autotune.config.chooser import StoredChooser
    from compiler.engine.program import Program

_LABELS = 3


def mismatch(chooser: StoredChooser, programs: Sequence[Program], frozen: bool) -> str | None:
    store, keys = chooser.store, [program.key for program in programs]
    if not programs or store.path == default_path():
        return None
    tables = [section.graphs for section in store.config.sections.values()]

    def labels(families: set[str] | None) -> list[str]:
        stored = (
            (table, key) for table in tables for key in table.raw if families is None or graph_family(key) in families
        )
        return list(dict.fromkeys(entry.label for table, key in stored for entry in table.get(key)))

    same = labels({*map(graph_family, keys)})
    if not same and labels({program.planner.family(not frozen) for program in programs}):
        how = "without freeze=True (--freeze). Leave that out" if frozen else "with freeze=True (--freeze). Add that"
        return f"{printable(store.path.name)} has no plan for this model as it is: it was tuned {how}, or tune again."
    if chooser.match_of(keys) != "none":
        return None
    if same:
        why = f"it was tuned for other sizes, dtypes or TF32 settings{_listed(same)}"
    elif others := labels(None):
        why = f"it was tuned for another model, or for this one's other mode or earlier code{_listed(others)}"
    else:
        why = "it holds no tuned model"
    return f"Nothing in {printable(store.path.name)} was used: {why}. Tune with this config to add this model."


def _listed(labels: list[str]) -> str:
    shown = [printable(label, 80) for label in labels if label][:_LABELS]
    return f" ({'; '.join(shown)})" if shown else ""
