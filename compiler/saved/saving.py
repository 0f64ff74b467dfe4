"""From a compiled model to a file."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compiler.capture.fx_graphs import dtypes_in
from compiler.capture.places import definition_of
from compiler.engine.inputs import default_modes
from compiler.engine.program import Program
from compiler.engine.settings import Settings
from compiler.frontend.controller import Controller
from compiler.frontend.example import Example
from compiler.frontend.private_copy import PrivateCopy
from compiler.frontend.python_check import NESTED, NotRepeatableError, difference
from compiler.frontend.reachable import Reachable
from compiler.frontend.specialization import Specialization
from compiler.ir.device import Device
from compiler.ir.layout import allocate, overlap
from compiler.kernels.candidate import Choices
from compiler.saved import container
from compiler.saved.arguments import by_name
from compiler.saved.branch_tracing import ReturnsSizeError, TracedBranch
from compiler.saved.checked_runner import in_aten
from compiler.saved.contents import Contents, Tuning
from compiler.saved.errors import InvalidError, SavedModelError, require
from compiler.saved.graphs import UnknownOpError, check_op
from compiler.saved.loading import find_device
from compiler.saved.narrowing import formats_in_use, narrowed
from compiler.saved.privacy import describe_call, drop_messages, refuse_leaks
from compiler.saved.range_tracing import RangeTracer, shapes_of
from compiler.saved.ranges import MOST_BRANCHES, Branch, Range, range_to_json
from compiler.saved.refusals import refuse_breaks, refuse_hooks
from compiler.saved.runner import FileRunner
from compiler.saved.tracing import TracedModel, dense, trace_model
from compiler.saved.trial_inputs import accepts
from compiler.saved.values import digests_in
from compiler.support.draws import Drawing, private_draws
from compiler.support.errors import NbtuneError, UnsupportedGraphError, UsageError, summarize
from compiler.support.files import as_path
from compiler.support.lock import compile_lock
from compiler.support.quiet import silently
from compiler.support.structure import flatten
from compiler.support.writes import WriteGuard
from compiler.verify.baseline import Baseline, Trial

_GUARD_PROBES = 24
_INSTEAD = "Change that, or save only its weights with torch.save(model.state_dict(), ...)."


def save(controller: Controller, path: str | os.PathLike[str]) -> None:
    file = as_path(path, "net.nbt")
    compilation = controller.compilation
    if compilation.example is None:
        refuse_breaks(controller.fallbacks)
        raise UsageError("The model is not compiled yet. Call it once, or pass example inputs, and then save it.")
    example, found = compilation.of_example()
    with compile_lock, example.modes(), torch.no_grad():
        refuse_breaks(found.fallbacks)
        with _as_refusals():
            refuse_hooks(controller.model, Reachable(compilation.forward))
        if compilation.largest_example is None:
            caveats = _save_example(controller, example, found, file)
        else:
            caveats = _save_range(controller, example, compilation.largest_example, file)
    for caveat in caveats:
        warnings.warn(f"{file} {caveat}", stacklevel=3)


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except UnknownOpError as error:
        place = f" at {error.node.origin}" if str(error.node.origin) else ""
        raise SavedModelError(f"Cannot save the model: {error}. Replace it{place} with other ops.") from None
    except (InvalidError, ReturnsSizeError, UnsupportedGraphError) as error:
        raise SavedModelError(f"Cannot save the model, because {error}.\n{_INSTEAD}") from error
    except (NbtuneError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SavedModelError(f"Cannot save the model, since its graph failed: {summarize(error)}") from error


def _save_example(controller: Controller, example: Example, found: Specialization, file: Path) -> list[str]:
    """Gives what to warn of."""
    forward, others = controller.compilation.forward, len(controller.compilation.specializations.all) - 1
    with _as_refusals():
        traced = trace_model(forward, example.args, example.kwargs, definition_of(forward))
        [(contents, tensors)] = narrowed([_contents(controller, traced)], formats_in_use(found.programs), False)
        # What is tried is what a load will read, so a file that it would refuse is never written.
        contents = Contents.from_json(json.loads(json.dumps(contents.to_json())))
        device = _device_of(contents, tensors)
        runner = _try_out(contents, tensors, traced, _settings(controller, found), device)
    contents = replace(contents, tuning=Tuning.of(runner.program.executable, runner.program.device))
    checksum = container.write(file, contents.to_json(), contents.to_store(tensors))
    runner.remember_as_verified(checksum, device, controller.settings.executor)
    caveat = (
        f"holds the model for its example alone, not for the {others} other kinds of call that it has met. "
        "Compile it with up_to= to save a range of sizes, or save it once for each call that you need."
    )
    return [caveat] if others else []


def _save_range(controller: Controller, example: Example, largest: Example, file: Path) -> list[str]:
    """Gives what to warn of."""
    compilation, own = controller.compilation, flatten((example.args, example.kwargs))[1]
    with _as_refusals():
        tracer = RangeTracer(compilation.forward, example, largest)
        wide = [_contents(controller, branch.model) for branch in tracer.branches]
        refuse_leaks(wide[-1][0], _inputs_of(tracer.branches[-1].model, own), {}, ())
        programs = [each.program for found in compilation.specializations.all for each in found.record.compiled]
        stored = narrowed(wide, formats_in_use(programs[::-1]), True)
        contents, tensors = stored[-1]
        branches = [
            (each, branch.domain, branch.domain.values_of(shapes_of(branch.model.given)))
            for (each, _), branch in zip(stored, tracer.branches, strict=True)
        ]
        weights = tensors[: len(contents.places("weight", "state"))]
        description = json.loads(json.dumps(range_to_json(tracer.largest, branches)))
        device = _device_of(contents, tensors)
        settings = in_aten(_settings_of(controller, programs))
        for branch, read in zip(tracer.branches, Range.from_json(description).branches, strict=True):
            _try_out_branch(tracer, branch, read, weights, replace(settings, workspaces={}), device)
    description["tuning"] = _tuning_of_all(compilation.specializations.all).to_json()
    container.write(file, description, contents.to_store(tensors))
    return [
        f"leaves out some sizes, such as {', '.join(str(list(each)) for each in shapes)}: the model takes more than "
        f"{MOST_BRANCHES} ways within its range, or one that a file cannot hold."
        for shapes in tracer.left_out[:1]
    ]


def _try_out_branch(
    tracer: RangeTracer,
    traced: TracedBranch,
    read: Branch,
    weights: list[Tensor],
    settings: Settings,
    device: torch.device,
) -> None:
    """Its conditions against Dynamo's guards, and its graph against eager at both ends. A load checks the plans."""
    probes = [shapes_of(traced.model.given), *tracer.probes_of(traced, _GUARD_PROBES)]
    for shapes in dict.fromkeys(probes):
        model = traced.on(*tracer.call_with(shapes))
        if shapes in (probes[0], probes[-1]):
            contents = read.at(read.domain.values_of(shapes))
            tensors = [*weights, *model.given, *model.captured.constants]
            # A cut call may have indices that are now too large.
            if accepts(contents.graph, list(map(dense, tensors))):
                _try_out(contents, tensors, model, settings, device)


def _tuning_of_all(specializations: Sequence[Specialization]) -> Tuning:
    """The picks of all the buckets in use. The largest decides which fusions are off."""
    runners = [runner for each in specializations for runner in each.record.buckets]
    runners += [runner for each in specializations for runner in each.runners]
    if not runners:
        return Tuning()
    picks = {name: pick for runner in reversed(runners) for name, pick in runner.program.executable.picks.items()}
    return replace(Tuning.of(runners[0].program.executable, runners[0].program.device), picks=picks)


def _inputs_of(traced: TracedModel, given: Sequence[Tensor]) -> list[Tensor]:
    return [*traced.weights, *given, *traced.captured.constants]


def _device_of(contents: Contents, tensors: Sequence[Tensor]) -> torch.device:
    return find_device(next((each.device for each in tensors if each.is_cuda), None), contents.device_type)


def _contents(controller: Controller, traced: TracedModel) -> tuple[Contents, list[Tensor]]:
    """With the tensor for each of the graph's inputs."""
    (forward, args, kwargs), captured, weights, given = traced.call, traced.captured, traced.weights, traced.given
    reachable, positional = Reachable(forward), _positional(forward)
    roots, named = reachable.roots, by_name(positional, args, kwargs)
    for node in captured.graph.nodes:
        check_op(node)
    for place, _ in captured.mutations:
        shared = place < len(weights) and sum(overlap(weights[place], other) for other in weights) > 1
        require(not shared, "it writes to a buffer that shares memory with another")
    stand_ins = [torch.empty(0) for _ in captured.results]
    arguments, result = describe_call(named, given, traced.wiring.build(stand_ins), stand_ins, traced.unread)
    if any(kind != "number" for _, kind, _, _ in digests_in(list(arguments.values()))):
        # In a trace's result, text that was made from an argument looks like the source's own. In Python's it does not.
        copy = PrivateCopy(traced.call, (), [traced.peek.tensors[place] for place in traced.written])
        with silently(), private_draws(), WriteGuard(copy.written), Drawing():
            real = copy.function(*copy.args, **copy.kwargs)
        describe_call(named, given, real, flatten(real)[1], traced.unread)
    drop_messages(captured.graph)
    contents = Contents(
        name=getattr(controller.model, "__name__", type(controller.model).__name__),
        graph=captured.graph,
        inputs=_names(roots, weights, len(given), len(captured.constants)),
        results=captured.results,
        mutations=captured.mutations,
        positional=positional,
        arguments=arguments,
        result=result,
        disable=controller.settings.disable,
        tuning=Tuning(),
    )
    tensors = _inputs_of(traced, given)
    refuse_leaks(contents, tensors, named, reachable.tensors)
    return contents, tensors


def _positional(forward: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):  # A built-in function may have none.
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _names(roots: Sequence[nn.Module], weights: Sequence[Tensor], arguments: int, constants: int) -> list[str | None]:
    """A weight keeps its name in the state dict, where it has one. An argument is not stored."""
    known = {
        id(tensor): name if len(roots) == 1 else f"{number}.{name}"
        for number, root in enumerate(roots)
        for name, tensor in (*root.named_buffers(), *root.named_parameters())
    }
    return [
        *(known.get(id(weight), f".weight.{place}") for place, weight in enumerate(weights)),
        *[None] * arguments,
        *(f".constant.{place}" for place in range(constants)),
    ]


def _settings(controller: Controller, found: Specialization) -> Settings:
    """The choices in use. A saved model is frozen, so it may have other kernels, for which the config is asked."""
    in_use = found.programs[0].executable if found.programs else None

    def choose(graph_key: str, device: Device) -> Choices:
        stored = controller.settings.chooser(graph_key, device)
        if in_use is None:
            return stored
        picks = in_use.picks
        return Choices(in_use.disabled, lambda spec: picks.get(spec.signature) or stored.pick(spec))

    return replace(_settings_of(controller, found.programs), chooser=choose)


def _settings_of(controller: Controller, programs: Sequence[Program]) -> Settings:
    """`max_error` excuses nothing where no layer is narrow."""
    precision = controller.settings.precision if formats_in_use(programs) else None
    return replace(controller.settings, freeze=True, target=None, precision=precision, on_phase=lambda phase: None)


def _try_out(
    contents: Contents, tensors: list[Tensor], traced: TracedModel, settings: Settings, device: torch.device
) -> FileRunner:
    """Build what a load will build, and compare it with eager. Only what it writes to is copied."""
    wiring, peek, written = traced.wiring, traced.peek, traced.written
    positions = {id(each): place for place, each in enumerate(tensors)}

    def eagerly(*inputs: Tensor) -> list[Tensor]:
        present = dict(zip(map(id, peek.tensors), inputs, strict=True))
        pool = [*traced.graph(*inputs), *(present.get(id(each), each) for each in (*traced.given, *wiring.kept))]
        return [pool[source] for source in wiring.sources]

    def from_file(inputs: Sequence[Tensor]) -> list[Tensor]:
        results = runner([own[place] for place in contents.places("argument")])
        for place in written:
            inputs[place].copy_(own[positions[id(peek.tensors[place])]])
        return results

    baseline = Baseline(eagerly, Trial(peek.tensors, written, ()), dtypes_in(traced.graph))
    baseline.compute_reference()
    with default_modes(device):
        own = [
            dense(tensor) if node.args["role"] == "weight" else allocate(node.type, device).copy_(tensor)
            for node, tensor in zip(contents.graph.inputs, tensors, strict=True)
        ]
        runner = FileRunner(contents, own, settings)
    verdict = baseline.judge(baseline.run(from_file), settings.precision.max_error if settings.precision else 0.0)
    problem = verdict.problem
    if problem is None:
        with contextlib.suppress(NotRepeatableError):
            problem = difference(traced.call, peek, traced.graph, written, verdict.eager_error)
    require(problem != NESTED, "it uses nested tensors, whose sizes depend on values")
    require(problem is None, f"its graph differs from eager: {problem}")
    return runner
