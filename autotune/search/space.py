"""The candidates of one kernel, and which of them are close to each other."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate, Space


@dataclass(frozen=True)
class SearchSpace:
    variants: Mapping[str, Space]
    suggestions: Sequence[Candidate]
    """The most promising first, beginning with the default."""
    objection: Callable[[Candidate], str | None]

    @staticmethod
    def of(spec: KernelSpec, device: Device) -> SearchSpace:
        return SearchSpace(
            registry.spaces(spec, device),
            registry.suggestions(spec, device),
            lambda candidate: registry.objection(spec, candidate, device),
        )

    def __contains__(self, candidate: Candidate) -> bool:
        space, knobs = self.variants.get(candidate.variant), candidate.knobs
        if space is None or space.keys() != knobs.keys():
            return False
        return all(value in space[name] for name, value in knobs.items()) and self.objection(candidate) is None

    def __iter__(self) -> Iterator[Candidate]:
        for variant, space in self.variants.items():
            for values in itertools.product(*space.values()):
                candidate = Candidate.of(variant, **dict(zip(space, values, strict=True)))
                if self.objection(candidate) is None:
                    yield candidate

    def draw(self, rng: random.Random) -> Candidate:
        """Any candidate, feasible or not."""
        sizes = [math.prod(map(len, space.values())) for space in self.variants.values()]
        (variant,) = rng.choices(list(self.variants), sizes)
        return Candidate.of(variant, **{name: rng.choice(values) for name, values in self.variants[variant].items()})

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """One knob a step up or down, or the same knobs in another variant. Some may be infeasible."""
        knobs = candidate.knobs
        for name, values in self.variants[candidate.variant].items():
            index = values.index(knobs[name])
            for value in values[max(index - 1, 0) : index + 2]:
                if value != knobs[name]:
                    yield Candidate.of(candidate.variant, **{**knobs, name: value})
        for variant, space in self.variants.items():
            if variant != candidate.variant and space.keys() & knobs.keys():
                yield self.fit(candidate, variant)

    def fit(self, candidate: Candidate, variant: str) -> Candidate:
        """The candidate of `variant` whose knobs are closest to those of one from elsewhere."""
        usual = next((other.knobs for other in self.suggestions if other.variant == variant), {})
        wanted = {**usual, **candidate.knobs}
        space = self.variants[variant]
        return Candidate.of(variant, **{name: _closest(space[name], wanted.get(name, 0)) for name in space})


def _closest(values: Sequence[int], wanted: int) -> int:
    return min(values, key=lambda value: abs(value - wanted))
