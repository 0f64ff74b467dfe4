"""The ways to run one kernel, and who picks among them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from compiler.fusion.spec import KernelSpec
    from compiler.ir.device import Device

Space = Mapping[str, tuple[int, ...]]
"""Each knob of a variant, and the values that it may take in rising order."""


@dataclass(frozen=True, order=True)
class Candidate:
    """A variant's name and a value for each of its knobs."""

    variant: str
    settings: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(variant: str, /, **knobs: int) -> Candidate:
        return Candidate(variant, tuple(sorted(knobs.items())))

    @property
    def knobs(self) -> dict[str, int]:
        return dict(self.settings)

    def __str__(self) -> str:
        return " ".join([self.variant, *(f"{name}={value}" for name, value in self.settings)])


ATEN = Candidate("aten")
"""The kernel's own ATen subgraph: its reference, its fallback and, without a GPU, its only way."""


def picks_to_json(picks: Mapping[str, Candidate]) -> dict[str, Any]:
    """By signature, as saved models hold them and a fleet sends them."""
    return {signature: [pick.variant, pick.knobs] for signature, pick in picks.items()}


def picks_from_json(data: Mapping[str, Any]) -> dict[str, Candidate]:
    return {signature: Candidate.of(variant, **knobs) for signature, (variant, knobs) in data.items()}


class StoredFormats(NamedTuple):
    """What `precision` chose for a graph."""

    precision: str
    max_error: float
    layers: tuple[str, ...]
    """Each one's format, or nothing where it keeps its own."""


@dataclass(frozen=True)
class Choices:
    """All that can be tuned in one graph. Where `pick` answers None, the default is used."""

    disabled: frozenset[str] = frozenset()
    pick: Callable[[KernelSpec], Candidate | None] = lambda spec: None
    is_verified: bool = False
    """Whether these choices were already verified for this graph, these weights and this machine."""
    may_race: bool = False
    """Whether the defaults are timed against their rivals."""
    formats: StoredFormats | None = None

    @staticmethod
    def of(disabled: Iterable[str], picks: Mapping[str, Candidate]) -> Choices:
        """From picks by signature."""
        return Choices(frozenset(disabled), lambda spec: picks.get(spec.signature))


class Chooser(Protocol):
    def __call__(self, graph_key: str, device: Device) -> Choices: ...


def choose_defaults(graph_key: str, device: Device) -> Choices:
    return Choices()
