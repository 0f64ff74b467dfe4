"""Calls with gradients enabled, which mostly means that `no_grad()` was forgotten.

The compiled forward runs all the same. If `backward()` is ever called, eager runs the forward again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compiler.capture.autocast import autocasting, current_autocast
from compiler.capture.lock import compile_lock_if_free
from compiler.capture.runner import Record
from compiler.capture.structure import NotRebuildableError, Structure, builder, flatten, tensors_in
from compiler.module.reachable import Reachable
from compiler.module.rehearsal import Rehearsal
from compiler.torch_private import children_of, has_global_hooks, has_hooks, own_parameters

_MAX_PROBES = 64


class _Census:
    """The model's modules and trainable parameters as they are now."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.modules = list(roots)
        self.slots: list[tuple[dict[str, Any], str, int]] = []
        """Where each parameter is kept, and its position in `parameters`."""
        self.parameters: list[Tensor] = []
        positions: dict[int, int] = {}
        seen = set(map(id, roots))
        for module in self.modules:
            for child in children_of(module).values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    self.modules.append(child)
            store = own_parameters(module)
            for name, parameter in store.items():
                if parameter is not None and parameter.requires_grad:
                    if id(parameter) not in positions:
                        positions[id(parameter)] = len(self.parameters)
                        self.parameters.append(parameter)
                    self.slots.append((store, name, positions[id(parameter)]))
        self.training = tuple([module.training for module in self.modules])
        self.is_training = any(root.training for root in roots)
        self.is_hooked = has_global_hooks() or any(map(has_hooks, self.modules))
        self.key = hash((self.training, self.is_hooked, tuple(positions)))

    @contextlib.contextmanager
    def reenacted(self, stand_ins: Sequence[Tensor]) -> Iterator[None]:
        """Put stand-ins in the parameters' places, and each module in the mode that it was in."""
        parameters = [store[name] for store, name, _ in self.slots]
        modes = [module.training for module in self.modules]
        try:
            self._install([stand_ins[position] for _, _, position in self.slots], self.training)
            yield
        finally:
            self._install(parameters, modes)

    def _install(self, parameters: Sequence[Tensor], modes: Sequence[bool]) -> None:
        for (store, name, _), parameter in zip(self.slots, parameters, strict=True):
            store[name] = parameter
        for module, mode in zip(self.modules, modes, strict=True):
            vars(module)["training"] = mode


@dataclass(frozen=True)
class _Probe:
    """What eager does with gradients enabled."""

    differentiable: tuple[bool, ...] = ()
    obstacle: str | None = None
    """A note on why recomputing would be wrong."""


class WithGradients:
    """Wraps a compiled call. One eager probe tells which results need gradients, and whether recomputing is right."""

    def __init__(self, forward: Callable[..., Any], compiled: Callable[..., Any], record: Record) -> None:
        self.forward, self._compiled, self._record = forward, compiled, record
        self._roots: list[nn.Module] | None = None
        self._loose: list[Tensor] = []
        """The tensors that the model reaches and that are no parameters."""
        self._census: _Census | None = None
        self._probes: dict[Hashable, _Probe] = {}
        self._builders: dict[Structure, Callable[[Sequence[Tensor]], Any]] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
        census = self._take_census()
        probe: _Probe | None
        if census.is_training and census.parameters:
            probe = _eagerly("is in eval mode but calls a model that is in train mode")
        else:
            key = (census.key, *[tensor.requires_grad for tensor in (*tensors, *self._loose)])
            probe = self._probes.get(key) or self._add_probe(key, census, args, kwargs)
        if probe is None:
            return self.forward(*args, **kwargs)
        if probe.obstacle is not None:
            self._record.add_note(probe.obstacle)
            return self.forward(*args, **kwargs)
        with torch.no_grad():
            result = self._compiled(args, kwargs, tensors)
        if not any(probe.differentiable):
            return result
        outputs = tensors_in(result)
        if len(outputs) != len(probe.differentiable):  # The model took a branch that the probe did not.
            return self.forward(*args, **kwargs)
        # Autograd cannot save an inference tensor, but eager may not have needed to.
        inputs = [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors]
        call = _Call(self.forward, flatten((args, kwargs))[0], census, probe.differentiable)
        attached = dict(
            zip(map(id, outputs), _Recompute.apply(call, outputs, *inputs, *census.parameters), strict=True)
        )
        structure, distinct = flatten(result)
        return self._builder(structure)([attached.get(id(tensor), tensor) for tensor in distinct])

    def _take_census(self) -> _Census:
        if self._census is not None and self._record.settings.freeze:
            return self._census
        if self._roots is None:
            reachable = Reachable(self.forward)
            self._roots = reachable.roots
            self._loose = [tensor for tensor in reachable.tensors if not isinstance(tensor, nn.Parameter)]
        elif not isinstance(getattr(self.forward, "__self__", None), nn.Module):
            # A function's global may name another model by now.
            reachable = Reachable(self.forward, enter_modules=False)
            self._roots, self._loose = reachable.modules, reachable.tensors
        self._census = _Census(self._roots)
        return self._census

    def _builder(self, structure: Structure) -> Callable[[Sequence[Tensor]], Any]:
        if structure not in self._builders:
            self._builders = {structure: builder(structure)}
        return self._builders[structure]

    def _add_probe(
        self, key: Hashable, census: _Census, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Probe | None:
        """None while another thread compiles."""
        if len(self._probes) >= _MAX_PROBES:
            self._probes.clear()
        try:
            with compile_lock_if_free() as is_held:
                if not is_held:
                    return None
                probe = _run_probe(self.forward, census, args, kwargs)
        except NotRebuildableError as error:
            probe = _eagerly(f"takes or returns {error}")
        except Exception:  # It differentiates within itself, or eager is about to say what is wrong.
            probe = _eagerly("needs autograd while it runs")
        self._probes[key] = probe
        return probe


def _eagerly(reason: str) -> _Probe:
    return _Probe(obstacle=f"With gradients enabled the model runs eagerly, because it {reason}. Use torch.no_grad().")


def _run_probe(forward: Callable[..., Any], census: _Census, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Probe:
    structure, inputs = flatten((args, kwargs))
    rehearsal = Rehearsal(forward, args, kwargs)
    # No activation is kept, so this needs no more memory than a call under `no_grad`.
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: packed)
    with rehearsal.run(), torch.enable_grad(), forgetting, rehearsal.journal:
        result = forward(*args, **kwargs)
    differentiable = tuple(tensor.requires_grad for tensor in tensors_in(result))
    if census.is_hooked:
        return _eagerly("has hooks")
    if not any(differentiable):
        return _Probe(differentiable)
    if rehearsal.had_python_effects or rehearsal.journal.saved or rehearsal.torch_drew:
        return _eagerly("changes its state or its inputs, or draws random numbers")
    builder(flatten(result)[0])  # Raises if the result cannot be made anew around other tensors.
    with rehearsal.run(), torch.enable_grad(), forgetting:
        stand_ins = [tensor.detach() for tensor in (*inputs, *census.parameters)]
        outputs = _Call(forward, structure, census, differentiable).run(stand_ins)
    if any(output.requires_grad for output in outputs):
        return _eagerly("uses a trainable tensor that is neither an argument nor a module's parameter")
    return _Probe(differentiable)


@dataclass(frozen=True)
class _Call:
    forward: Callable[..., Any]
    arguments: Structure
    census: _Census
    differentiable: tuple[bool, ...]

    def run(self, stand_ins: Sequence[Tensor]) -> list[Tensor]:
        """Eagerly, with stand-ins for the inputs and then for the parameters."""
        args, kwargs = builder(self.arguments)(stand_ins)
        with self.census.reenacted(stand_ins[len(stand_ins) - len(self.census.parameters) :]):
            return tensors_in(self.forward(*args, **kwargs))


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.autocast = call, current_autocast()
        ctx.save_for_backward(*sources)
        ctx.set_materialize_grads(False)
        results = tuple([output.detach() for output in outputs])  # Autograd forbids writing to a view made here.
        if not all(call.differentiable):
            ctx.mark_non_differentiable(
                *(r for r, wanted in zip(results, call.differentiable, strict=True) if not wanted)
            )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), autocasting(ctx.autocast):
            # The gradient stops at these views, so the sources' own hooks fire once, and their history counts once.
            stand_ins = [source.view_as(source) if source.requires_grad else source for source in ctx.saved_tensors]
            outputs = ctx.call.run(stand_ins)
        pairs = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if dy is not None and y.requires_grad]
        wanted = [stand_in for stand_in in stand_ins if stand_in.requires_grad]
        if not pairs:
            return (None,) * (2 + len(stand_ins))
        ends, seeds = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(ends, wanted, seeds, create_graph=create_graph, allow_unused=True))
        return None, None, *(next(found) if stand_in.requires_grad else None for stand_in in stand_ins)
