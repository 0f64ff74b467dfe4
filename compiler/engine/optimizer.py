"""Runs `step()` of torch's SGD, Adam and AdamW as multi-tensor kernels, on the optimiser's own state."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adam, AdamW, Optimizer

from compiler.build.pool import build
from compiler.engine.inputs import default_modes
from compiler.engine.program import machine_for
from compiler.engine.settings import Settings
from compiler.ir.device import target_device
from compiler.ir.graph import TensorType
from compiler.ir.layout import is_dense, same_layout
from compiler.kernels.optimizers import BLOCK, Rule, count_source, norm_source, update_source
from compiler.runtime.launch import Machine
from compiler.runtime.multi_tensor import Batch, MultiTensorUpdate
from compiler.support.errors import KernelError, summarize
from compiler.support.optimizers_private import add_to_each, note_step
from compiler.verify.accuracy import judge

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class NotFused(Exception):
    """Our kernels cannot make this step. The message is a clause for the report, and empty if none is due."""


@dataclass
class Update:
    """One step of an optimiser, ready to launch."""

    kernels: MultiTensorUpdate = field(init=False)
    parameters: list[Tensor] = field(default_factory=list)
    """Those that have gradients, in the kernels' order."""
    written: list[Tensor] = field(default_factory=list)
    host_steps: list[Tensor] = field(default_factory=list)

    def account(self, optimizer: Optimizer, may_have_skipped: bool = False) -> None:
        """The host's part, after the launch. To learn of a skipped step it waits for the GPU, as torch does."""
        increment_version(self.written)
        if self.host_steps and not (may_have_skipped and self.kernels.controls["found_inf"].item()):
            add_to_each(self.host_steps, 1)
        note_step(optimizer)


class FusedOptimizer:
    """It reads the optimiser anew for each step, so it follows schedules, `load_state_dict` and new groups."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._kernels: MultiTensorUpdate | None = None
        self._layouts: list[Any] = []

    def step(self, optimizer: Optimizer) -> None:
        """From the parameters' `.grad`. May raise `NotFused`, and has then changed nothing."""
        gradients = {id(each): each.grad for group in optimizer.param_groups for each in group["params"]}
        given = {key: each for key, each in gradients.items() if each is not None}
        if any(type(each) is not Tensor or each.layout is not torch.strided for each in given.values()):
            raise NotFused("a gradient is sparse or sharded")
        update = self.prepare(optimizer, {key: (each.dtype, each.stride()) for key, each in given.items()})
        with default_modes(update.parameters[0].device):
            update.kernels.bind([given[id(each)] for each in update.parameters])
            update.kernels.apply()
            update.account(optimizer)

    def prepare(self, optimizer: Optimizer, gradients: Mapping[int, tuple[torch.dtype, Sequence[int]]]) -> Update:
        """`gradients` has their dtypes and strides, by their parameters' ids. It changes nothing of the user's."""
        if type(optimizer) not in (SGD, Adam, AdamW):
            raise NotFused(f"only SGD, Adam and AdamW have kernels, and it is {type(optimizer).__name__}")
        update, batches, layouts = Update(), list[Batch](), list[Any]()
        for number, group in enumerate(optimizer.param_groups):
            kinds = defaultdict(list)
            for each in group["params"]:
                if id(each) in gradients:
                    kinds[each.dtype, gradients[id(each)][0]].append(each)
            for dtypes, parameters in kinds.items():
                rule = _rule_of(optimizer, group, *dtypes)
                rows, steps = _state_of(optimizer, parameters, rule)
                on_host = not (group.get("fused") or group.get("capturable"))
                addresses = tuple(tuple(map(Tensor.data_ptr, row)) for row in rows)
                counters = () if on_host else tuple(map(Tensor.data_ptr, steps))
                batches.append(Batch(number, rule, tuple(map(Tensor.numel, parameters)), addresses, counters))
                layouts += [(gradients[id(row[0])][1], *map(Tensor.stride, row)) for row in rows]
                update.parameters += parameters
                update.written += [each for row in rows for each in row]
                update.host_steps += steps if on_host else []
        if not batches:
            raise NotFused
        device = update.parameters[0].device
        with default_modes(device):
            if self._kernels is None or (self._kernels.batches, self._layouts) != (batches, layouts):
                machine = machine_for(device, self._settings)
                _require_plain(optimizer, update, batches, layouts, machine)
                for rule in {batch.rule for batch in batches}:
                    self._verify(rule, machine)
                self._kernels, self._layouts = MultiTensorUpdate(batches, machine), layouts
            values = [_hyperparameters(optimizer.param_groups[each.group], each.rule) for each in batches]
            self._kernels.load(values, torch.stack(update.host_steps).tolist() if update.host_steps else [])
        update.kernels = self._kernels
        return update

    def _verify(self, rule: Rule, machine: Machine) -> None:
        if problem := _problem_of(rule, machine, self._settings.target):
            if self._settings.strict:
                raise KernelError(f"The optimiser's kernel failed: {problem}.\nWithout strict=True torch's own runs.")
            raise NotFused(f"its kernel failed: {problem}")


def _rule_of(optimizer: Optimizer, group: dict[str, Any], dtype: torch.dtype, gradient_dtype: torch.dtype) -> Rule:
    numbers = (group["weight_decay"], *(group.get("betas") or (group["momentum"], group["dampening"])))
    if group["differentiable"] or any(isinstance(each, Tensor) for each in numbers):
        raise NotFused("it is differentiable, or a hyperparameter other than lr is a tensor")
    if dtype not in _FLOATS or gradient_dtype not in _FLOATS:
        raise NotFused(f"a parameter is of {dtype}")
    decay: Any = ("decoupled" if group.get("decoupled_weight_decay") else "l2") if group["weight_decay"] else None
    if isinstance(optimizer, SGD):
        states = ("momentum_buffer",) * bool(group["momentum"])
        return Rule("sgd", dtype, gradient_dtype, states, decay, group["maximize"], group["nesterov"])
    return Rule("adam", dtype, gradient_dtype, _MOMENTS[: 2 + group["amsgrad"]], decay, group["maximize"], False)


def _hyperparameters(group: dict[str, Any], rule: Rule) -> list[Any]:
    if rule.algorithm == "sgd":
        return [group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"]]
    betas = group["betas"]
    logs = [math.log(beta) if beta else -math.inf for beta in betas]
    return [group["lr"], group["weight_decay"], group["eps"], betas[1], 1 - betas[0], 1 - betas[1], *logs]


def _state_of(optimizer: Optimizer, parameters: list[Tensor], rule: Rule) -> tuple[list[list[Tensor]], list[Tensor]]:
    """Each parameter with its states, and the counts of steps."""
    states = [optimizer.state.get(each, {}) for each in parameters]
    rows = [[each, *map(state.get, rule.states)] for each, state in zip(parameters, states, strict=True)]
    if any(each is None for row in rows for each in row):  # Torch makes the state, so that it stays torch's.
        raise NotFused
    if any(type(each) not in (Tensor, torch.nn.Parameter) for row in rows for each in row):
        raise NotFused("a parameter is sharded or quantized")
    return rows, [state["step"] for state in states] if rule.algorithm == "adam" else []


def _require_plain(
    optimizer: Optimizer, update: Update, batches: Sequence[Batch], layouts: Sequence[Any], machine: Machine
) -> None:
    if not machine.device.is_gpu:
        raise NotFused
    device, parameters = machine.torch_device, update.parameters
    if any(each.device != device for each in update.written):
        raise NotFused("its tensors are on several devices")
    if len(set(map(Tensor.data_ptr, update.written))) < len(update.written) or not all(map(Tensor.numel, parameters)):
        raise NotFused("a parameter is empty, or is listed twice")
    rules = [batch.rule for batch in batches for _ in batch.sizes]
    for each, rule, strides in zip(parameters, rules, layouts, strict=True):
        states = [optimizer.state[each][name] for name in rule.states]
        is_alike = all((state.shape, state.dtype) == (each.shape, each.dtype) for state in states)
        if not (is_alike and is_dense(TensorType.of(each))):
            raise NotFused("a parameter has gaps, or a state of another type")
        if not all(same_layout(each.shape, each.stride(), other) for other in strides):
            raise NotFused("a parameter's gradient or state is laid out differently")
    steps = [
        optimizer.state[each]["step"] for each, rule in zip(parameters, rules, strict=True) if rule.algorithm == "adam"
    ]
    if update.host_steps:
        is_plain = len(update.host_steps) == len(steps) and all(each.device.type == "cpu" for each in steps)
    else:
        is_plain = all((each.device, each.dtype) == (device, torch.float32) for each in steps)
    if not is_plain:
        raise NotFused("it counts its steps on several devices, or in float64")


@functools.cache
def _problem_of(rule: Rule, machine: Machine, target: str | None) -> str | None:
    try:
        for source in (update_source(rule, 1), norm_source(rule, 1), count_source(1)) if target else ():
            build(source, target_device(str(target))).result()
        reference = _sample_step(replace(rule, dtype=torch.float64), rule, None, machine.torch_device)
        ours, eager = (_sample_step(rule, rule, each, machine.torch_device) for each in (machine, None))
        return judge(ours, eager, reference).problem
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return summarize(error)


def _sample_step(rule: Rule, rounding: Rule, machine: Machine | None, device: torch.device) -> list[Tensor]:
    """A made-up parameter's norm, value and states after one step: by our kernels on `machine`, or by torch's."""
    noise = torch.randn(5, BLOCK + 40, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    gradient = noise[0].to(rounding.gradient_dtype)
    weight, *states = (each.to(rounding.dtype).to(rule.dtype) for each in (noise[1], noise[2], *noise[3:].square()))
    states, step = states[: len(rule.states)], torch.full((), 2.0, dtype=torch.float32, device=device)
    options: dict[str, Any] = {"lr": 0.5, "weight_decay": 0.25 * bool(rule.decay), "maximize": rule.maximize}
    if rule.algorithm == "sgd":
        options |= {"momentum": 0.75 * len(states), "dampening": 0.25 * (not rule.nesterov), "nesterov": rule.nesterov}
    else:
        options |= {"betas": (0.75, 0.96875), "eps": 0.125, "amsgrad": len(states) == len(_MOMENTS)}
    if machine is None:
        weight.grad = gradient.to(rule.dtype)
        kind: Any = SGD if rule.algorithm == "sgd" else AdamW if rule.decay == "decoupled" else Adam
        optimizer = kind([weight], **options)
        optimizer.state[weight] = dict(zip(rule.states, states, strict=True)) | {"step": step.cpu()}
        norm = gradient.double().norm().to(torch.promote_types(rule.dtype, torch.float32))
        optimizer.step()
    else:
        addresses = tuple(map(Tensor.data_ptr, (weight, *states)))
        kernels = MultiTensorUpdate([Batch(0, rule, (len(weight),), (addresses,), (step.data_ptr(),))], machine)
        kernels.load([_hyperparameters(options, rule)], [])
        kernels.bind([gradient])
        norm = kernels.measure()[0]
        kernels.apply()
    return [norm, weight, *states]
