"""Multi-tensor kernels for SGD and Adam. One launch serves many parameters, whose addresses it reads from a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from compiler.kernels.source import KernelSource, Parameter
from compiler.lowering.value import TRITON_TYPES

BLOCK = 2048
COLUMNS = ("first_program", "numel", "step", "gradient", "weight", "state0", "state1", "state2")
"""Of the table, which has a row for each parameter. From `step` on they are addresses."""
HYPERPARAMETERS = {
    "sgd": ("lr", "weight_decay", "momentum", "undamped"),
    "adam": ("lr", "weight_decay", "eps", "beta2", "rest1", "rest2", "log_beta1", "log_beta2"),
}
"""`undamped`, `rest1` and `rest2` are one less the dampening and the betas, which float32 would round too early."""
CONTROLS = {"unscale": 1.0, "clip_factor": 1.0, "clip_bound": float("inf"), "found_inf": 0.0}
"""What clipping and a `GradScaler` do to the update, and the values with which they do nothing."""

_WARPS = 4
_PARAMETERS = (
    Parameter("table", "input", 0, torch.int64),
    Parameter("owners", "input", 1, torch.int32),
    Parameter("controls", "input", 2, torch.float32),
    Parameter("values", "input", 3, torch.float32, alignment=4),
)


@dataclass(frozen=True)
class Rule:
    """All about an update that its kernel's text depends on."""

    algorithm: Literal["sgd", "adam"]
    dtype: torch.dtype
    gradient_dtype: torch.dtype
    states: tuple[str, ...]
    """Their keys in the optimiser's state."""
    decay: Literal["l2", "decoupled"] | None
    maximize: bool
    nesterov: bool


def update_source(rule: Rule, programs: int) -> KernelSource:
    """`values` has the hyperparameters."""
    states = [f"state{place}" for place in range(len(rule.states))]
    head = [f"{name} = tl.load(values + {place})" for place, name in enumerate(HYPERPARAMETERS[rule.algorithm])]
    if rule.algorithm == "adam":
        head += [f"count = tl.load({_step_pointer()}) + 1", *_bias_correction(1), *_bias_correction(2)]

    def body(mask: str) -> list[str]:
        lines = [f"{name} = tl.load({name}_at{mask}).to(tl.float32)" for name in ("gradient", "weight", *states)]
        lines += [
            "gradient = gradient * unscale * clip_factor",
            "gradient = tl.where(gradient > clip_bound, clip_bound, gradient)",
            "gradient = tl.where(gradient < -clip_bound, -clip_bound, gradient)",
            *["gradient = -gradient"] * rule.maximize,
            *["gradient += weight_decay * weight"] * (rule.decay == "l2"),
            *["weight *= 1 - lr * weight_decay"] * (rule.decay == "decoupled"),
            *(_adam(rule) if rule.algorithm == "adam" else _sgd(rule)),
        ]
        narrowed = f"to(tl.{TRITON_TYPES[rule.dtype]})"
        return [*lines, *(f"tl.store({name}_at, {name}.{narrowed}{mask})" for name in ("weight", *states))]

    dtypes = {"gradient": rule.gradient_dtype} | dict.fromkeys(("weight", *states), rule.dtype)
    lines = [*_ROW, *_controls(), "if found_inf == 0:", *_indented([*head, *_over_block(dtypes, body, "")])]
    return _source(f"{rule.algorithm}_update", lines, programs)


def norm_source(rule: Rule, programs: int) -> KernelSource:
    """Writes two `values` for each program: its gradients' sum of squares, and NaN if any of them is not finite."""

    def body(mask: str) -> list[str]:
        return [
            f"gradient = tl.load(gradient_at{mask}).to(tl.float32) * unscale",
            "tl.store(values + 2 * program, tl.sum(gradient * gradient))",
            "tl.store(values + 2 * program + 1, tl.sum(gradient * 0))",
        ]

    block = _over_block({"gradient": rule.gradient_dtype}, body, ", 0")
    return _source("gradient_norm", [*_ROW, *_controls(), *block], programs)


def count_source(parameters: int) -> KernelSource:
    """Apart from the update, whose programs all read the old count."""
    lines = [f"row = table + tl.program_id(0) * {len(COLUMNS)}", *_controls(), f"step = {_step_pointer()}"]
    return _source("count_steps", [*lines, "tl.store(step, tl.load(step) + 1 - found_inf)"], parameters, warps=1)


def _sgd(rule: Rule) -> list[str]:
    if not rule.states:
        return ["weight -= lr * gradient"]
    direction = "(gradient + momentum * state0)" if rule.nesterov else "state0"
    return ["state0 = momentum * state0 + undamped * gradient", f"weight -= lr * {direction}"]


def _adam(rule: Rule) -> list[str]:
    is_amsgrad = len(rule.states) == 3
    return [
        "gap = gradient - state0",
        "state0 = tl.where(rest1 < 0.5, state0 + rest1 * gap, gradient - gap * (1 - rest1))",
        "state1 = beta2 * state1 + rest2 * gradient * gradient",
        *["state2 = tl.maximum(state2, state1, tl.PropagateNan.ALL)"] * is_amsgrad,
        f"root = tl.sqrt_rn({'state2' if is_amsgrad else 'state1'}) / tl.sqrt_rn(correction2) + eps",
        "weight -= lr / correction1 * (state0 / root)",
    ]


def _bias_correction(number: int) -> list[str]:
    """1 - beta ** count. Near zero that would cancel, so there it is a series."""
    series = "1"
    for term in range(7, 1, -1):
        series = f"(1 + x / {term} * {series})"
    return [f"x = count * log_beta{number}", f"correction{number} = tl.where(x > -0.3, -x * {series}, 1 - tl.exp(x))"]


def _column(name: str) -> str:
    return f"tl.load(row + {COLUMNS.index(name)})"


def _step_pointer() -> str:
    return f"{_column('step')}.to(tl.pointer_type(tl.float32))"


def _controls() -> list[str]:
    return [f"{name} = tl.load(controls + {place})" for place, name in enumerate(CONTROLS)]


_ROW = ["program = tl.program_id(0)", f"row = table + tl.load(owners + program) * {len(COLUMNS)}"]


def _over_block(dtypes: dict[str, torch.dtype], body: Callable[[str], list[str]], other: str) -> list[str]:
    """A whole, aligned block has a branch of its own, since only there can loads be wide."""
    lines = [f"start = (program - {_column('first_program')}) * {BLOCK}", f"left = {_column('numel')} - start"]
    lines += [f"{name}_address = {_column(name)} + start * {dtype.itemsize}" for name, dtype in dtypes.items()]
    pointers = {name: f"{name}_address.to(tl.pointer_type(tl.{TRITON_TYPES[dtype]}))" for name, dtype in dtypes.items()}
    whole = [f"{name}_at = tl.multiple_of({pointer}, 16) + lanes" for name, pointer in pointers.items()]
    partial = [f"{name}_at = {pointer} + lanes" for name, pointer in pointers.items()]
    return [
        *lines,
        f"lanes = tl.arange(0, {BLOCK})",
        f"if (left >= {BLOCK}) & (({' | '.join(f'{name}_address' for name in dtypes)}) % 16 == 0):",
        *_indented([*whole, *body("")]),
        "else:",
        *_indented([*partial, *body(f", lanes < left{other}")]),
    ]


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _source(name: str, lines: Sequence[str], programs: int, warps: int = _WARPS) -> KernelSource:
    head = f"@triton.jit\ndef {name}({', '.join(each.name for each in _PARAMETERS)}):"
    return KernelSource(name, "\n".join([head, *_indented(lines), ""]), _PARAMETERS, programs, warps, 1)
