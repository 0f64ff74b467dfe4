"""Which searches a config file holds as finished, so that only the rest run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from autotune.config import GraphEntry, KernelEntry, StoredChooser
from autotune.search.budget import Limits
from compiler.ir.device import Device
from compiler.kernels import registry
from compiler.kernels.candidate import ATEN

if TYPE_CHECKING:
    from autotune.search.sites import Tunable
    from compiler.fusion.plan import Plan
    from compiler.fusion.spec import KernelSpec


def tunable(plan: Plan, device: Device) -> list[tuple[KernelSpec, int]]:
    """The kernels that there is more than one way to run on this device, with their counts."""
    return [(spec, count) for spec, count in plan.tunable() if set(registry.spaces(spec, device)) - {ATEN.variant}]


def graph_in_use(program: Tunable, chooser: StoredChooser) -> GraphEntry | None:
    """The program's stored entry, if the program runs exactly its options and picks."""
    entry = chooser.graph(program.key, program.device)
    if entry is None or chooser.match_of([program.key]) != "exact":
        return None
    covered = all(spec.signature in entry.picks for spec, _ in tunable(program.executable.plan, program.device))
    return entry if covered else None


def is_finished(entry: GraphEntry | KernelEntry | None, limits: Limits) -> bool:
    return entry is not None and entry.finished and not limits.outdo(entry.budget_s)


def finished_note(entries: Iterable[GraphEntry | None]) -> str:
    enough = 2 * min(entry.budget_s for entry in entries if entry)
    return f"The config holds a finished search. It goes on with a budget over {enough:g} s."


def unfinished_kernels(
    programs: Iterable[Tunable], chooser: StoredChooser, limits: Limits
) -> list[tuple[KernelSpec, int]]:
    """The kernels that still need tuning, each with its launches in one call."""
    specs: dict[str, KernelSpec] = {}
    counts: Counter[str] = Counter()
    for program, runs in Counter(programs).items():
        for spec, count in tunable(program.executable.plan, program.device):
            if not is_finished(chooser.kernel(spec, program.device), limits):
                specs[spec.signature] = spec
                counts[spec.signature] += runs * count
    return [(spec, counts[signature]) for signature, spec in specs.items()]
