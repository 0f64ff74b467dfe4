"""Repeats of the user's own Python at full speed, for a profile or a comparison."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from compiler.frontend.dynamo.effects import Effects, find_effects
from compiler.frontend.ledger import own_calls
from compiler.frontend.private_copy import Call, NotCopyableError, PrivateCopy
from compiler.frontend.validation import error_of
from compiler.support.quiet import silently


class Repeats:
    """A call, on a private copy of all that it changes. If there can be none, `obstacle` says why."""

    def __init__(self, call: Call) -> None:
        self.effects = effects = find_effects(*call)
        self.error = error_of(*call, effects)
        """What the call would raise, where that is known."""
        self.obstacle = effects.obstacle if effects.unknown is not None else None
        try:
            self.copy = PrivateCopy(call, effects.changed, effects.written)
        except NotCopyableError:
            self.copy, self.obstacle = PrivateCopy(call, (), ()), "it changes something that cannot be copied"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Nothing is printed, and afterwards the copy is rewound."""
        with silently(), own_calls(), _other_draws() if _may_draw(self.effects) else contextlib.nullcontext():
            try:
                yield
            finally:
                self.copy.rewind()


def _may_draw(effects: Effects) -> bool:
    return effects.draws or effects.unknown is not None


@contextlib.contextmanager
def _other_draws() -> Iterator[None]:
    """Eager code cannot be given a generator. So torch's own take a detour, through numbers that never come again."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    seeds = [generator.seed() for generator in generators]
    try:
        yield
    finally:
        for generator, state, seed in zip(generators, states, seeds, strict=True):
            if generator.initial_seed() == seed:  # Else someone has seeded it meanwhile.
                generator.set_state(state)
