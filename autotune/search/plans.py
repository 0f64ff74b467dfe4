"""Other ways to run one graph: which there are, and how to assemble them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

from autotune.config import Pick, StoredChooser
from autotune.search.model_study import Point
from autotune.search.sites import Tunable
from autotune.search.stored import tunable
from compiler.fusion.spec import KernelSpec
from compiler.kernels.candidate import Candidate, Choices
from compiler.support.errors import KernelError

if TYPE_CHECKING:
    from compiler.engine.executable import Executable

_NEVER_OFF = frozenset({"cuda_graph"})
_Graph = TypeVar("_Graph", bound=Tunable)


class Plans(Generic[_Graph]):
    """Assembles variations of the plan that the program runs now, its baseline."""

    def __init__(self, program: _Graph, chooser: StoredChooser, user_disabled: frozenset[str]) -> None:
        self.program, self.baseline = program, program.executable
        self._chooser = chooser
        self._user_disabled = user_disabled

    @property
    def options(self) -> frozenset[str]:
        """The options that are worth turning on or off, and that a config may hold."""
        return (self.baseline.options | self.baseline.disabled) - self._user_disabled - _NEVER_OFF

    def point_of(self, executable: Executable) -> Point:
        picks = executable.picks
        return Point(
            executable.disabled - self._user_disabled - _NEVER_OFF,
            {spec.signature: picks[spec.signature] for spec, _ in tunable(executable.plan, self.program.device)},
        )

    def stored_picks(self, executable: Executable) -> dict[str, Pick]:
        picks, uses = executable.picks, tunable(executable.plan, self.program.device)
        return {spec.signature: Pick(picks[spec.signature], spec.version) for spec, _ in uses}

    def assemble(self, point: Point) -> Executable:
        choices = Choices(point.disabled | self._user_disabled, lambda spec: self.pick(point, spec))
        executable = self.program.assemble(choices)
        failed = [item for item in executable.fallbacks if item.kind == "failed"]
        if new := [item for item in failed if item not in self.baseline.fallbacks]:
            raise KernelError(f"{new[0].op}: {new[0].reason}")
        return executable

    def pick(self, point: Point, spec: KernelSpec) -> Candidate | None:
        """The point's candidate, else the stored best. Never a near shape's winner, which no worker has verified."""
        if candidate := point.picks.get(spec.signature):
            return candidate
        stored = self._chooser.kernel(spec, self.program.device)
        return stored.best[0].candidate if stored and stored.best else None
