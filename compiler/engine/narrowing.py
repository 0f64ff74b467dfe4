"""Picks a format for each layer of a graph: the most time saved, within the error that the user allows."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from compiler.engine.inputs import default_modes
from compiler.engine.layer_times import Option, time_layers
from compiler.engine.narrow_inputs import NarrowInputs
from compiler.engine.racing import can_time
from compiler.ir.aten import run_graph
from compiler.kernels.candidate import StoredFormats
from compiler.narrow.distance import Distance, distance, logits_among, looks_like_noise
from compiler.narrow.formats import Format, Precision
from compiler.narrow.layers import Layer, find_layers
from compiler.narrow.weights import NarrowWeight
from compiler.support.draws import private_draws
from compiler.support.pacing import in_background
from compiler.verify.accuracy import are_constant

if TYPE_CHECKING:
    from compiler.engine.program import Program

Formats = dict[Layer, Format]

AIMS = (0.7, 0.35)
"""Shares of `max_error` to aim for on the example. The rest is left for other inputs. The second is for a retry."""
_LEAST_GAIN = 0.05  # Of a layer's time.
_STAYS = "The model stays at full precision, since {}."
_CONSTANT = "constant inputs are no evidence of the error. It is narrowed at the first call with real ones"
_NOISE = (
    "The example looks like random numbers, which are no evidence of the error that narrow layers make on real data. "
    "Compile with a real input."
)
_UNTIMED = "Without a GPU no layer was timed, so all that fit within max_error are narrowed."
_OUTGROWN = "The config's formats gave an error of {:.2g} with these weights and inputs, so they were chosen again."


class Tried(NamedTuple):
    """One set of formats. Its time and bytes are those of the graph's linear layers alone."""

    layers: int
    """How many are narrow."""
    ms: float | None
    nbytes: int
    distance: Distance


@dataclass
class Narrowing:
    """What was chosen for one graph, and why."""

    precision: Precision
    layers: list[Layer] = field(default_factory=list)
    formats: Formats = field(default_factory=dict)
    times_us: Mapping[Option, float] = field(default_factory=dict)
    tried: list[Tried] = field(default_factory=list)
    chosen: Tried | None = None
    notes: list[str] = field(default_factory=list)
    awaits_inputs: bool = False

    @property
    def stored(self) -> StoredFormats | None:
        """None if no choice was made."""
        names = tuple(self.formats[layer].name if layer in self.formats else "" for layer in self.layers)
        return StoredFormats(self.precision.name, self.precision.max_error, names) if self.chosen else None


def narrow(program: Program, tensors: Sequence[Tensor], aim: float) -> None:
    """Gives a program that has no plan yet its narrow layers. With an `aim` of 0 it gets none."""
    settings = program.settings
    if (precision := settings.precision) is None:
        return
    program.narrowing = found = Narrowing(precision)
    program.key += f"_{precision.name}"
    # A decoding step is not frozen, since its buffers change. Its parameters are watched all the same.
    weights = [
        place
        for place in program.inputs.weights
        if place not in program.written
        if settings.freeze or isinstance(tensors[place], Parameter)
    ]
    found.layers = [] if program.inputs.trains else find_layers(program.planner.graph, weights)
    if reason := _obstacle(program, found, aim):
        found.notes.append(_STAYS.format(reason))
        return
    settings.on_phase("narrow")
    with default_modes(program.inputs.device):
        search = _Search(program, tensors, found, aim)
        found.formats = search.run()
        found.chosen = search.trial(found.formats)
        if found.formats:
            program.narrow(search.inputs_for(found.formats))


def _obstacle(program: Program, found: Narrowing, aim: float) -> str | None:
    settings, inputs = program.settings, program.inputs
    if inputs.trains:
        return "it is being trained"
    if not (settings.freeze or settings.owns_cache):
        return "it could not be frozen"
    if not found.layers:
        return "it has no linear layer, and only those are narrowed"
    if not aim:
        return "its narrow plans exceeded max_error once they were compiled"
    found.awaits_inputs = are_constant(_arguments(program))
    return _CONSTANT if found.awaits_inputs else None


def _arguments(program: Program) -> list[Tensor]:
    return [program.inputs.tensors[place] for place in program.inputs.arguments if place < program.count]


class _Search:
    """Errors are measured on the graph in ATen, which needs no build."""

    def __init__(self, program: Program, weights: Sequence[Tensor], found: Narrowing, aim: float) -> None:
        self._program, self._found, self._aim, self._precision = program, found, aim, found.precision
        self._graph, self._tensors = program.planner.graph, list(program.inputs.tensors)
        self._weights, self._logits = weights, logits_among(self._graph)
        with private_draws():
            self._exact = run_graph(self._graph, self._tensors)
        self._trials: dict[frozenset[Option], Tried] = {}

    def run(self) -> Formats:
        found = self._found
        found.notes += [_NOISE] * looks_like_noise(_arguments(self._program))
        if (stored := self._stored()) is not None:
            if self._load(error := self.trial(stored).distance) <= 1:
                return stored
            found.notes.append(_OUTGROWN.format(error.error))
        moves = self._gainful()
        self.trial({})
        if not moves:
            found.notes.append(_STAYS.format("no layer gains time by narrow numbers"))
        elif not self._fits(moves):
            moves = self._cheapest_first(moves)
            count = bisect.bisect_left(range(1, len(moves)), True, key=lambda count: not self._fits(moves[:count]))
            moves = moves[:count]
            found.notes += (
                [] if moves else [_STAYS.format(f"no layer fits within max_error={found.precision.max_error:g}")]
            )
        return {layer: format for layer, format, _ in moves}

    def trial(self, formats: Formats) -> Tried:
        if (key := frozenset(formats.items())) not in self._trials:
            found = self._found
            options = [(layer, formats.get(layer)) for layer in found.layers]
            ms = sum(found.times_us[each] for each in options) / 1e3 if found.times_us else None
            nbytes = sum(layer.nbytes(format) for layer, format in options)
            self._trials[key] = Tried(len(formats), ms, nbytes, self._distance(formats))
            found.tried.append(self._trials[key])
        return self._trials[key]

    def inputs_for(self, formats: Formats) -> NarrowInputs:
        source = functools.partial(NarrowWeight.shared, precision=self._precision)
        projections = {each: format for layer, format in formats.items() for each in layer.projections}
        return NarrowInputs(projections, self._weights, source)

    def _distance(self, formats: Formats) -> Distance:
        if not formats:
            return Distance(0.0, 0.0 if self._logits else None)
        self._program.settings.on_phase("narrow")
        inputs = self.inputs_for(formats)
        with private_draws():
            ours = run_graph(inputs.rewrite(self._graph), [*self._tensors, *inputs.tensors])
        return distance(ours, self._exact, self._logits)

    def _load(self, measured: Distance) -> float:
        """The share of what is allowed, in a measure in which independent errors add up."""
        precision = self._precision
        return max((measured.error / precision.max_error) ** 2, (measured.divergence or 0) / precision.max_divergence)

    def _fits(self, moves: Sequence[_Move]) -> bool:
        return self._load(self.trial({layer: format for layer, format, _ in moves}).distance) <= self._aim**2

    def _stored(self) -> Formats | None:
        """The config's, if they were chosen under this bound for these layers."""
        stored, layers = self._program.stored_choices.formats, self._found.layers
        if stored is None or self._aim != AIMS[0] or stored.max_error != self._precision.max_error:
            return None
        known = {each.name: each for each in self._precision.formats_on(self._program.machine.device)}
        formats = {layer: known.get(name) for layer, name in zip(layers, stored.layers, strict=False) if name}
        is_valid = len(stored.layers) == len(layers) and all(each and at.can_take(each) for at, each in formats.items())
        return {layer: each for layer, each in formats.items() if each} if is_valid else None

    def _gainful(self) -> list[_Move]:
        """For each layer, each format that is faster than all those before it."""
        formats, moves = self._precision.formats_on(self._program.machine.device), []
        options = [(layer, each) for layer in self._found.layers for each in formats if layer.can_take(each)]
        costs = self._costs(options)
        for layer, own in itertools.groupby(options, key=lambda option: option[0]):
            best = costs[layer, None]
            for _, format in own:
                if (gain := best - costs[layer, format]) > _LEAST_GAIN * best:
                    moves.append(_Move(layer, format, gain))
                    best -= gain
        return moves

    def _costs(self, options: Sequence[tuple[Layer, Format]]) -> Mapping[Option, float]:
        program, found, gains = self._program, self._found, self._precision.gains
        every: list[Option] = [*((layer, None) for layer in found.layers), *options]
        if not can_time(program.machine):
            found.notes.append(_UNTIMED)
            return {
                (at, each): at.nbytes(each) * (0.8 if each and each.narrows_activations else 1) for at, each in every
            }
        if in_background():  # Other calls keep the GPU busy.
            return {(at, each): at.nbytes(None) * (1 - gains.get(_kind(at, each), 0)) for at, each in every}
        found.times_us = times = time_layers(every, program.machine, program.settings)
        gains |= {_kind(layer, format): 1 - times[layer, format] / times[layer, None] for layer, format in options}
        return times

    def _cheapest_first(self, moves: Sequence[_Move]) -> list[_Move]:
        """By the error that each adds alone, for the time that it saves. A layer's own keep their order."""
        loads = [self._load(self._distance({layer: format})) for layer, format, _ in moves]
        noise = 0.9 * min(loads)  # Any change alters the rounding of all later layers.
        prices, last = {}, dict[Layer, tuple[float, float]]()
        for move, load in zip(moves, loads, strict=True):
            paid, price = last.get(move.layer, (noise, 0.0))
            prices[move] = max(price, (load - paid) / move.gain) if load < float("inf") else load
            last[move.layer] = load, prices[move]
        return sorted(moves, key=prices.__getitem__)


class _Move(NamedTuple):
    layer: Layer
    format: Format
    gain: float


def _kind(layer: Layer, format: Format | None) -> tuple[object, ...]:
    return layer.depth, layer.widths, layer.rows.bit_length() // 3, format
