"""From a compiled model to a file. It is traced anew, so that the file holds the model as it is now."""

from __future__ import annotations

import inspect
import json
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from compiler.candidate import Choices
from compiler.capture.export import NotExportableError, export
from compiler.capture.fx_import import import_fx
from compiler.capture.lowering import lower
from compiler.capture.places import users_line
from compiler.capture.structure import flatten
from compiler.device import Device
from compiler.errors import NbtuneError, UnsupportedGraphError, UsageError, summarize
from compiler.layout import allocate, conform, densified, overlap
from compiler.module.check import Baseline
from compiler.module.controller import Controller
from compiler.module.example import Example
from compiler.module.reachable import Reachable
from compiler.module.specialization import Specialization
from compiler.program import Program
from compiler.saved import container, known_good
from compiler.saved.arguments import by_name
from compiler.saved.contents import Contents, Tuning
from compiler.saved.errors import InvalidError, SavedModelError, require
from compiler.saved.graphs import UnknownOpError, check_op
from compiler.saved.loading import find_device
from compiler.saved.privacy import describe_call, drop_messages, refuse_leaks
from compiler.saved.refusals import refuse_breaks, refuse_effects, refuse_hooks
from compiler.saved.runner import FileRunner, lasting
from compiler.settings import Settings
from compiler.tensors import is_plain_tensor
from compiler.torch_private import pytree

_INSTEAD = "Change that, or save only its weights with torch.save(model.state_dict(), ...)."


def save(controller: Controller, path: str | os.PathLike[str]) -> None:
    file = container.as_path(path)
    if not controller.prepared:
        raise UsageError("The model is not compiled yet. Call it once, or pass example inputs, and then save it.")
    with controller.on_example() as (example, found, others):
        refuse_breaks(found)
        try:
            refuse_hooks(controller.model, Reachable(controller.forward))
            baseline = _baseline(controller.forward, example)
            contents, tensors, build_result = _capture(controller, example, baseline)
            # What is tried is what a load will read, so a file that it would refuse is never written.
            contents = Contents.from_json(json.loads(json.dumps(contents.to_json())))
            device = find_device(next((each.device for each in tensors if each.is_cuda), None), contents.device_type)
            program = _try_out(contents, tensors, build_result, baseline, _settings(controller, found), device)
        except UnknownOpError as error:
            place = f" at {error.node.origin}" if str(error.node.origin) else ""
            raise SavedModelError(f"Cannot save the model: {error}. Replace it{place} with other ops.") from None
        except (InvalidError, NotExportableError, UnsupportedGraphError) as error:
            line = users_line(traceback.extract_tb((error.__cause__ or error).__traceback__))
            place = f", at {line}" if line and isinstance(error, NotExportableError) else ""
            raise SavedModelError(f"Cannot save the model, because {error}{place}.\n{_INSTEAD}") from error
        except (NbtuneError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise SavedModelError(f"Cannot save the model, since its graph failed: {summarize(error)}") from error
        contents = replace(contents, tuning=Tuning.of(program.executable, program.device))
        checksum = container.write(file, contents.to_json(), contents.to_store(tensors))
    known_good.record(checksum, device, controller.settings.executor, program)
    if others:
        warnings.warn(
            f"{file} holds the model for its example alone, not for the {others} other kinds of call that it has met. "
            "Compile and save it once for each that you need.",
            stacklevel=3,
        )


def _baseline(forward: Callable[..., Any], example: Example) -> Baseline:
    try:
        baseline = Baseline(forward, example)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise SavedModelError(
            f"Cannot save the model, since it no longer takes its example: {summarize(error)}\n"
            "Compile it again as it is now, and save that."
        ) from error
    refuse_effects(baseline)
    baseline.compute_reference()
    return baseline


def _capture(
    controller: Controller, example: Example, baseline: Baseline
) -> tuple[Contents, list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """With the tensor for each of the graph's inputs, and what builds the model's own kind of result."""
    forward, reachable = controller.forward, Reachable(controller.forward)
    structure, given = flatten((example.args, example.kwargs))
    positional, roots = _positional(forward), reachable.roots
    named = by_name(positional, example.args, example.kwargs)
    with baseline.rehearsal.run():
        dense = list(map(_dense, given))
        graph, weights, build_result = export(forward, roots, structure, dense)
        with torch.inference_mode(False), torch.no_grad():
            lowered = lower(graph, [*map(_dense, weights), *dense], lambda inputs: [])
    captured = import_fx(lowered.graph, range(len(weights)))
    for node in captured.graph.nodes:
        check_op(node)
    stand_ins = [torch.empty(0) for _ in pytree.tree_leaves(graph.graph.output_node().args)]
    require(len(captured.results) == len(stand_ins), "it changes the shape of an input or a buffer in place")
    for place, _ in captured.mutations:
        shared = place < len(weights) and sum(overlap(weights[place], other) for other in weights) > 1
        require(not shared, "it writes to a buffer that shares memory with another")
    arguments, result = describe_call(named, given, build_result(stand_ins), stand_ins)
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
    tensors = [*weights, *given, *captured.constants]
    refuse_leaks(contents, tensors, named, reachable.tensors)
    return contents, tensors, build_result


def _dense(tensor: Tensor) -> Tensor:
    """As a load will lay it out."""
    return conform(tensor.detach(), densified(tensor.shape, tensor.stride())) if is_plain_tensor(tensor) else tensor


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

    return replace(controller.settings, freeze=True, target=None, chooser=choose, on_phase=lambda phase: None)


def _try_out(
    contents: Contents,
    tensors: list[Tensor],
    build_result: Callable[[Sequence[Tensor]], Any],
    baseline: Baseline,
    settings: Settings,
    device: torch.device,
) -> Program:
    """Build what a load will build, and compare it with eager. Only what it writes to is copied."""
    with lasting(device):
        own = [
            _dense(tensor) if node.args["role"] == "weight" else allocate(node.type, device).copy_(tensor)
            for node, tensor in zip(contents.graph.inputs, tensors, strict=True)
        ]
        runner = FileRunner(contents, own, settings)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = runner(flatten((args, kwargs))[1])
        for place in contents.places("state"):
            tensors[place].data.copy_(own[place])
        return build_result(results)

    problem = baseline.judge(baseline.run(call)).problem
    require(problem is None, f"its graph differs from eager: {problem}")
    return runner.program
