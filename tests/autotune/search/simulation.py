"""A simulated GPU under the real tuner: kernels with known costs, a virtual clock and seeded noise."""

import contextlib
import math
import random
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from autotune.exploring import bench, kernel
from autotune.measure import memory, timing
from autotune.search import budget, costs, sites, tuning
from autotune.workers import Outcome
from compiler import frontend as compiled_module
from compiler.build import pool
from compiler.engine import choosing
from compiler.engine.timed_calls import TimedCalls
from compiler.frontend.ledger import Ledger
from compiler.ir.device import Device
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate
from compiler.support import phase_clock
from compiler.verify.accuracy import Verdict

GPU = Device("Simulated", "sm90", 132, 232_448)
SPACES = {"tiled": {"block": (16, 32, 64, 128, 256), "stages": (1, 2, 3, 4, 5), "warps": (1, 2, 4, 8)}, "aten": {}}
DEFAULT = Candidate.of("tiled", block=32, stages=2, warps=4)
BEST = Candidate.of("tiled", block=128, stages=3, warps=8)
SUGGESTIONS = [DEFAULT, Candidate("aten"), Candidate.of("tiled", block=64, stages=2, warps=4)]


@dataclass(frozen=True)
class Spec:
    size: int
    kind: str = "matmul"
    family: str = "matmul-00000000"
    label: str = "linear"
    dtype: str = "float16"
    version: int = 1
    flops: int = 0
    nbytes: int = 0
    multiplies_codes: bool = False

    @property
    def signature(self):
        return f"matmul-{self.size:012x}"

    @property
    def sizes(self):
        return {"m": self.size}


def objection(candidate):
    knobs = candidate.knobs
    return "too much shared memory" if knobs and knobs["block"] * knobs["stages"] > 512 else None


def bowl_us(spec, candidate):
    """A kernel takes its size in microseconds at best."""
    if candidate.variant == "aten":
        return 3.0 * spec.size
    return spec.size * (1 + sum(0.2 * abs(math.log2(value / BEST.knobs[name])) for name, value in candidate.settings))


def done(result=None):
    future = Future()
    future.set_result(result)
    return future


@dataclass
class World:
    """Stands in for the clock, the build pool, the worker and the compiled module."""

    seed: int = 0
    noise: float = 0.0
    alone_us: object = bowl_us
    in_place_us: object = None
    eager_factor: float = 4.0
    options: dict = field(default_factory=lambda: {"epilogue": 1.3, "cuda_graph": 3.0})
    """What turning each off does to the time."""
    fault: object = lambda spec, candidate: None
    problem: str | None = None
    assemble_seconds: float = 0.3
    loading_seconds: float = 0.0
    now: float = 0.0
    timed: list = field(default_factory=list)
    built: list = field(default_factory=list)
    assembled: list = field(default_factory=list)
    open_workers: int = 0

    def install(self, monkeypatch):
        self.rng = random.Random(self.seed)
        clock = SimpleNamespace(monotonic=lambda: self.now, perf_counter=lambda: self.now)
        for module in (budget, costs, phase_clock, timing):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(timing, "_round", self._round)
        monkeypatch.setattr(registry, "spaces", lambda spec, device: SPACES)
        monkeypatch.setattr(registry, "suggestions", lambda spec, device: SUGGESTIONS)
        monkeypatch.setattr(registry, "objection", lambda spec, candidate, device: objection(candidate))
        monkeypatch.setattr(registry, "sources", lambda spec, candidate, device: [(spec, candidate)])
        monkeypatch.setattr(choosing, "build", lambda source, device: self.built.append(source) or done())
        monkeypatch.setattr(sites, "describe", lambda device: GPU)
        monkeypatch.setattr(memory, "compiled_bytes", lambda programs: None)
        monkeypatch.setattr(memory, "peak_bytes", lambda *_: None)
        monkeypatch.setattr(pool, "capacity", lambda: 2)
        for module in (tuning, bench):
            monkeypatch.setattr(module, "LocalWorker", lambda: _Worker(self))
        monkeypatch.setattr(kernel, "listing", lambda spec, candidate, *_: f"# {candidate}")
        monkeypatch.setattr(
            compiled_module, "compile_model", lambda model, settings: _Controller(self, model, settings)
        )
        monkeypatch.setattr(compiled_module, "controller_of", lambda fast: fast)
        return self

    def jitter(self):
        return self.rng.lognormvariate(0, self.noise)

    def _round(self, call, count, device):
        seconds = call() * 1e-6 * self.jitter()
        self.now += count * seconds
        return seconds


class _Worker:
    def __init__(self, world):
        self.world, self.closed = world, False
        world.open_workers += 1

    def submit(self, spec, candidate):
        world = self.world
        world.now += 0.1
        fault = world.fault(spec, candidate)
        world.timed.append((spec, candidate))
        return done(fault or Outcome(world.alone_us(spec, candidate) * world.jitter()))

    def close(self):
        self.world.open_workers -= not self.closed
        self.closed = True


class _Executable:
    """Calling `replay` gives its microseconds."""

    triton_kernels = library_calls = prepared_bytes = 0
    fallbacks = notes = ()

    def __init__(self, program, choices):
        self.world, self.plan, self.disabled = program.world, program.plan, choices.disabled | program.user_disabled
        self.options = frozenset(self.world.options) - self.disabled
        self.picks = {spec.signature: choices.pick(spec) or DEFAULT for spec, _ in self.plan.tunable()}

    def release(self):
        pass

    def replay(self):
        cost = self.world.in_place_us or self.world.alone_us
        total = sum(count * cost(spec, self.picks[spec.signature]) for spec, count in self.plan.tunable())
        return total * math.prod(self.world.options[name] for name in self.disabled)

    def kernels(self):
        return [
            SimpleNamespace(spec=spec, count=count, candidate=self.picks[spec.signature], origins=[], source="")
            for spec, count in self.plan.tunable()
        ]


class _Program:
    device, planner = GPU, SimpleNamespace(family=lambda frozen: str(frozen))
    inputs = SimpleNamespace(trains=False)
    narrowing = narrow_inputs = None

    def __init__(self, world, model, settings):
        self.world, self.user_disabled = world, settings.disable
        self.key = f"{sum(size * count for size, count in model.items()):012x}"
        uses = [(Spec(size), count) for size, count in model.items()]
        self.plan = SimpleNamespace(tunable=lambda: uses, call_steps=uses)
        self.executable = self.assemble(settings.chooser(self.key, GPU))

    def assemble(self, choices):
        self.world.now += self.world.assemble_seconds
        executable = _Executable(self, choices)
        self.world.assembled.append((executable.disabled, tuple(executable.picks.items())))
        return executable

    def install(self, executable):
        self.executable = executable

    def record(self, executable):
        pass

    def plan_for(self, disabled):
        return self.plan


class _Controller:
    """A model is a dict from kernel size to count."""

    torch_device = torch.device("cpu")
    plans = later_programs = narrowings = ()
    is_generating = has_trained = False
    job = mode_left = None

    def __init__(self, world, model, settings):
        self.world, self.model, self.settings = world, model, settings
        self.compilation, self.ledger = self, Ledger()
        self.notes, self.fallbacks, self.verdict, self.runs_eagerly = [], [], Verdict(), False

    @property
    def executable(self):
        return self.programs[0].executable

    def prepare(self, args, kwargs):
        self.settings.on_phase("plan")
        self.programs = self.searched_programs = [_Program(self.world, self.model, self.settings)]
        self.world.now += self.world.loading_seconds
        self.settings.on_phase("check")
        self.world.now += 0.2
        self.on_prepared()

    def check(self):
        self.world.now += 0.2
        self.verdict = Verdict(problem=self.world.problem)
        return self.verdict

    @contextlib.contextmanager
    def trial_calls(self):
        eager_us = self.world.eager_factor * sum(size * count for size, count in self.model.items())
        yield TimedCalls(lambda: eager_us, self.executable.replay)

    def prefer_eager(self, reason):
        self.runs_eagerly = True
        self.notes.append(reason)
