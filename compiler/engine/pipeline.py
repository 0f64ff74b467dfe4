"""The compiler's pipeline, and what is tried when its result is not right."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from compiler.engine.choosing import Builds, choose
from compiler.engine.executable import Executable
from compiler.engine.inputs import default_modes
from compiler.engine.planning import LAUNCH_OPTIONS
from compiler.engine.racing import Race
from compiler.engine.settings import Fallback
from compiler.engine.verifying import ModelCheck, RoundsTooMuch, Verified, rounding_option
from compiler.ir.device import target_device
from compiler.ir.options import OPTIONS
from compiler.kernels.candidate import Choices
from compiler.support.draws import private_draws
from compiler.support.errors import BadInputs, summarize
from compiler.support.pacing import in_background

if TYPE_CHECKING:
    from compiler.engine.program import Program

Meanwhile = Callable[[], ModelCheck | None]
"""Work for the time that the kernels take to build, done before any of them runs. A second call must cost nothing."""


def pipeline(program: Program, choices: Choices | None, meanwhile: Meanwhile) -> Executable:
    """Without `choices`, the config's are used. The tuner runs it again with others."""
    choices, tell = choices or program.stored_choices, program.settings.on_phase
    disabled = choices.disabled | program.settings.disable
    machine = program.machine.with_options(disabled)
    with default_modes(machine.torch_device):
        tell("plan")
        graph = program.planner.simplify(disabled)
        plan = program.planner.fuse(graph)
        race = Race(plan, choices, machine, program.settings)
        picks = choose(plan, race.choices, machine)
        tell("build")
        race.start(builds := Builds(picks, machine))
    check = meanwhile()
    with default_modes(machine.torch_device):
        verified = program.verifier.verify(plan, builds, race, choices.is_verified, check)
        return _record(verified, program, disabled)


def compile_program(program: Program, meanwhile: Meanwhile = lambda: None) -> Program:
    """If the plan as a whole is wrong or cannot be made, a fusion is at fault: find it and turn it off."""
    try:
        executable = compile_accurately(program, None, meanwhile)
    except (BadInputs, torch.OutOfMemoryError):
        raise
    except Exception as error:
        meanwhile()  # Planning may have failed before its turn.
        if program.settings.strict or not (found := _without_faulty(program, error)):
            raise
        executable = found
    program.install(executable)
    return program


def compile_accurately(program: Program, choices: Choices | None, meanwhile: Meanwhile = lambda: None) -> Executable:
    """With the options off that round too much for this graph."""
    try:
        return pipeline(program, choices, meanwhile)
    except RoundsTooMuch as miss:
        option, problem = miss.args
    return _without(option, problem, program, choices or program.stored_choices)


def round_less(program: Program, problem: str) -> bool:
    """After the whole model has missed the accuracy rule. False if the plan in use has no option that rounds."""
    plan = program.executable.plan
    # In that layout, the CPU's convolutions add all their terms in one chain.
    sums_longer = "channels_last" in plan.options and not program.machine.device.is_gpu
    if option := rounding_option(plan) or ("channels_last" if sums_longer else None):
        choices = replace(program.stored_choices, disabled=program.executable.disabled, is_verified=False)
        program.install(_without(option, problem, program, choices))
    return option is not None


def _without(option: str, problem: str, program: Program, choices: Choices) -> Executable:
    executable = compile_accurately(program, replace(choices, disabled=choices.disabled | {option}))
    executable.notes.append(f"{option} is off, since with it {problem}.")
    return executable


def _without_faulty(program: Program, error: Exception) -> Executable | None:
    choices = program.stored_choices
    try:
        suspects = sorted(program.plan_for(choices.disabled).options)
    except Exception:
        suspects = sorted(OPTIONS.keys() - choices.disabled - LAUNCH_OPTIONS)
    for names in (*([name] for name in suspects), suspects):
        with contextlib.suppress(Exception):
            executable = compile_accurately(program, Choices(choices.disabled | set(names), choices.pick))
            reason = f"this fusion was turned off after a fault: {summarize(error)}"
            executable.fallbacks.append(Fallback("failed", ", ".join(names), "", reason))
            return executable
    return None


def _record(verified: Verified, program: Program, disabled: frozenset[str]) -> Executable:
    settings, device = program.settings, program.machine.device
    shown_for = device if device.is_gpu else target_device(settings.target or "sm90")
    workspace = program.workspace_for_new_plan()
    executable = Executable(verified, program.inputs, disabled, shown_for, workspace, settings.is_step)
    if not in_background():  # While one thread captures, no other may call `torch.cuda.synchronize()`.
        with private_draws():
            executable.passes()
    return executable
