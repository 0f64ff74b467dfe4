"""Compiles one model, frozen, and compares it with eager on inputs that the compiler has not seen, at three sizes."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from benchmarks.zoo import models
from benchmarks.zoo.outcome import Outcome
from benchmarks.zoo.resizing import further_sizes
from benchmarks.zoo.specimen import FIRST, Sizes, Specimen
from compiler.engine.background import background
from compiler.engine.choosing import defaults
from compiler.engine.program import Program
from compiler.engine.settings import Settings
from compiler.frontend import Controller, compile_model, controller_of
from compiler.frontend.kinds import label_of
from compiler.frontend.traced_call import TracedCall
from compiler.fusion.spec import KernelSpec
from compiler.ir.aten import is_view
from compiler.ir.device import target_device
from compiler.kernels.candidate import ATEN, Candidate
from compiler.runtime.launch import Machine
from compiler.support.errors import summarize
from compiler.support.structure import tensors_in
from compiler.verify.accuracy import Verdict, judge, reference_dtype
from compiler.verify.reference import Upcasting


@dataclass(frozen=True)
class Conditions:
    device: str
    dtype: torch.dtype
    target: str | None = None
    resizes: bool = True


@torch.no_grad()
def try_model(name: str, conditions: Conditions) -> Outcome:
    device, dtype = conditions.device, conditions.dtype
    try:
        specimen = models.build(name, device, dtype)
    except Exception as error:
        return Outcome(name, "skipped", f"it cannot be built: {summarize(error)}")
    try:
        return _compile_and_compare(name, specimen, conditions)
    except Exception:
        # Only now, since an eager call beforehand would do the model's one-time set-up for the compiler.
        args, kwargs = specimen.inputs(device, dtype)
        try:
            specimen.model(*args, **kwargs)
        except Exception as error:
            if device != "cpu":
                torch.cuda.synchronize(device)  # This raises if it is we who broke the GPU's context.
            return Outcome(name, "skipped", f"it does not run eagerly: {summarize(error)}")
        raise


def _compile_and_compare(name: str, specimen: Specimen, conditions: Conditions) -> Outcome:
    further = further_sizes(specimen) if conditions.resizes else ()
    # Not `nbtune.compile`, which reads the user's config, and times the model on a GPU that the workers share.
    fast = compile_model(specimen.model, Settings(freeze=True, target=conditions.target, compile_after=0))
    controller = controller_of(fast)
    args, kwargs = specimen.inputs(conditions.device, conditions.dtype)
    controller.compilation.prepare(args, kwargs)
    fast(*args, **kwargs)
    verdict = _compare(fast, specimen, conditions, FIRST)
    programs = controller.programs
    fallbacks = [*controller.fallbacks, *(each for program in programs for each in program.executable.fallbacks)]
    is_whole = len(programs) == 1 and not any(each.kind == "graph_break" for each in fallbacks)
    kernels = [kernel for program in programs for kernel in _kernels(program, conditions.target)]
    counts = [_count_ops(*kernel) for kernel in kernels]
    outcome = Outcome(
        name,
        "right" if verdict.right else "wrong",
        verdict.problem,
        graphs=len(programs),
        one_graph=is_whole,
        frozen=is_whole and programs[0].settings.freeze,
        ops=sum(ops for ops, _ in counts),
        generated_ops=sum(generated for _, generated in counts),
        kernels=len({spec.signature for spec, candidate in kernels if candidate != ATEN}),
        error=verdict.error if verdict.right else None,
        eager_error=verdict.eager_error,
        fallbacks=[asdict(each) for each in dict.fromkeys(fallbacks)],
        notes=[*controller.notes, *(note for program in programs for note in program.executable.notes)],
    )
    try:
        for sizes in further if verdict.right else ():
            _try_sizes(outcome, fast, specimen, conditions, sizes)
    finally:
        background.wait()
    return outcome


def _try_sizes(outcome: Outcome, fast: Any, specimen: Specimen, conditions: Conditions, sizes: Sizes) -> None:
    """Adds what became of them to the outcome."""
    controller = controller_of(fast)
    traces, eager_calls = _traces(controller), controller.ledger.calls["eager"]
    args, kwargs = specimen.inputs(conditions.device, conditions.dtype, sizes)
    outcome.sizes.append(label := label_of(list(tensors_in((args, kwargs)))))
    fast(*args, **kwargs)
    if not (verdict := _compare(fast, specimen, conditions, sizes)).right:
        outcome.status, outcome.problem, outcome.error = "wrong", f"at {label}: {verdict.problem}", None
    outcome.traces += _traces(controller) > traces
    outcome.eager_calls += controller.ledger.calls["eager"] > eager_calls
    later = (each for program in controller.later_programs for each in program.executable.fallbacks)
    failed = [asdict(each) for each in dict.fromkeys([*controller.fallbacks, *later]) if each.kind == "failed"]
    outcome.fallbacks += [each for each in failed if each not in outcome.fallbacks]
    outcome.notes = list(dict.fromkeys([*outcome.notes, *controller.notes]))
    outcome.unpadded = [note.partition(" ")[0] for note in outcome.notes if " cannot be padded" in note]


def _traces(controller: Controller) -> int:
    runs = (each.run for each in controller.compilation.specializations.all)
    return sum(run.capture.versions if isinstance(run, TracedCall) else 1 for run in runs)


def _compare(fast: Any, specimen: Specimen, conditions: Conditions, sizes: Sizes) -> Verdict:
    args, kwargs = specimen.inputs(conditions.device, conditions.dtype, sizes)

    def answers(model: Any) -> list[torch.Tensor]:
        torch.manual_seed(1)
        return list(tensors_in(model(*args, **kwargs)))

    ours, eager = answers(fast), answers(specimen.model)
    wide, model = reference_dtype([conditions.dtype]), specimen.model
    if any(isinstance(each, torch.nn.RNNBase) for each in model.modules()):  # Its Python compares dtypes.
        model = copy.deepcopy(model).to(wide)
    with Upcasting(wide):
        reference = answers(model)
    return judge(ours, eager, reference)


def _kernels(program: Program, target: str | None) -> Iterator[tuple[KernelSpec, Candidate]]:
    """One for each step of a call. Without a GPU, those that one would start from."""
    if program.machine.device.is_gpu:
        plan, picks = program.executable.plan, program.executable.picks
        return ((step.spec, picks.get(step.spec.signature, ATEN)) for step in plan.call_steps)
    plan = program.planner.for_gpu().plan_for(program.executable.disabled)
    machine = Machine(torch.device("cpu"), target_device(target or "sm90"))
    return ((step.spec, defaults(step.spec, machine)[0]) for step in plan.call_steps)


def _count_ops(spec: KernelSpec, candidate: Candidate) -> tuple[int, int]:
    """All, and those in generated code. Where a library runs the anchor, the ops round it are still generated."""
    ops = sum(not is_view(node) and node.op != "getitem" for node in spec.graph.nodes)
    return ops, 0 if candidate == ATEN else ops if candidate.settings else ops - len(spec.anchors)
