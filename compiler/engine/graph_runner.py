"""One captured graph, compiled and checked."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, fx

from compiler.capture.aten_tracing import lower, lower_with_backward
from compiler.capture.fx_graphs import dtypes_in, without_grad_switches
from compiler.capture.fx_import import import_fx
from compiler.capture.joint import import_joint, with_gates
from compiler.capture.known_masks import without_known_masks
from compiler.engine.autograd_function import Differentiable
from compiler.engine.narrowing import AIMS, narrow
from compiler.engine.pipeline import compile_program, round_less
from compiler.engine.program import Program, result_of
from compiler.engine.settings import Settings
from compiler.engine.training_program import TrainingProgram
from compiler.engine.verifying import ModelCheck
from compiler.ir.graph import InputOrder
from compiler.ir.layout import overlap
from compiler.runtime.lanes import make_room_for_check
from compiler.support.autocast import autocasting, current_autocast
from compiler.support.errors import BadInputs, KernelError, NbtuneError, UnsupportedGraphError, summarize
from compiler.support.stack import with_stack_room
from compiler.support.tensors import storage_address
from compiler.verify.accuracy import Verdict
from compiler.verify.baseline import Baseline, Run, Trial

SHORT_OF_MEMORY = "There was not enough free memory to compile it. Free some, or use a smaller batch."


class Declined(Exception):
    """A graph is not compiled. The message says why."""

    def __init__(self, kind: Literal["unsupported", "failed"], reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


class GraphRunner:
    """Takes one tensor for each placeholder. Without `trains`, it must be called with gradients disabled.

    Making one raises `Declined` or `BadInputs`, or under `strict` a `KernelError`. It changes none of `tensors`.
    """

    program: Program
    verdict: Verdict
    _differentiated: list[int]
    _storages: tuple[list[int] | None, set[int]]
    _results: Sequence[Any] = ()
    """How the graph's outputs are made from a plan's, if that is neither padded nor for training."""

    def __init__(
        self,
        graph: fx.GraphModule,
        tensors: Sequence[Tensor],
        weights: Sequence[int],
        settings: Settings,
        trains: bool,
        keyed_inputs: InputOrder | None = None,
    ) -> None:
        """`weights` are the positions of the tensors that the model holds."""
        self.weights, self.settings, self._keyed_inputs = weights, settings, keyed_inputs
        self.trains = trains and any(isinstance(each, Tensor) and each.requires_grad for each in tensors)
        self.graph, self._dtypes = graph, dtypes_in(graph)
        self._autocast, self._is_inference = current_autocast(), torch.is_inference_mode_enabled()
        self.caveat: str | None = None
        self.notes: dict[str, None] = {}
        """For the report. Its calls add to them."""
        self.is_due = False
        """Whether the next call's inputs are to check it again."""
        self.watch: Any = None
        """Set and read by the frontend: its `Watch` on the weights that a frozen plan has folded."""
        self._compile(tensors)

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        return self._run(tensors, self.program)

    def run_unchecked(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        """Reads the weights where they were in the last call."""
        return self._run(tensors, self.program.run_unchecked)

    def overlaps(self, tensors: Sequence[Tensor]) -> bool:
        """Whether one of its writes would show in another input, which the graph does not allow for."""
        held = [tensors[place].data_ptr() for place in self._watched_weights]
        if held != self._storages[0]:  # Asking for a storage costs several times as much.
            self._storages = held, {storage_address(tensors[place]) for place in self._watched_weights}
        given = (storage_address(tensors[place]) for place in self._watched_arguments)
        if len(self._storages[1].union(given)) == len(self._watched):
            return False
        pairs = ((one, other) for one in self.written for other in self._watched if one != other)
        return any(overlap(tensors[one], tensors[other]) for one, other in pairs)

    def trial(self, tensors: Sequence[Tensor] | None = None) -> Trial:
        return Trial(self.program.example() if tensors is None else tensors, self.written, self._differentiated)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Those that it was compiled under."""
        with autocasting(self._autocast), torch.inference_mode(self._is_inference), torch.no_grad():
            yield

    def check(self, tensors: Sequence[Tensor] | None = None) -> Verdict:
        """Compare it with torch's own kernels again. A wrong answer is only reported."""
        with self._declining():
            self.verdict = self._judge(self._baseline(tensors))
        return self.verdict

    def check_or_compile(self, tensors: Sequence[Tensor]) -> None:
        """On better inputs than it was compiled on. These may turn a fusion off, or rule a kernel out."""
        self.program.refresh(tensors)
        narrowing = self.program.narrowing
        if (narrowing and narrowing.awaits_inputs) or not self.check(tensors).right:
            self._compile(tensors)
        self.is_due = False

    @with_stack_room
    def _compile(self, tensors: Sequence[Tensor]) -> None:
        baselines: list[Baseline] = []

        def run_eagerly() -> ModelCheck | None:
            """Before anything else runs on inputs that may be bad, and before the plan needs its memory."""
            if not baselines:
                self.settings.on_phase("eager")
                baselines.append(self._baseline(tensors))
            is_comparable = self._results and not (baselines[0].caveat or self.written or self.settings.precision)
            return functools.partial(self._are_right, baselines[0], tensors) if is_comparable else None

        def capture(aim: float) -> Program:
            program = self._capture(tensors)
            if self.settings.precision:
                run_eagerly()
                narrow(program, tensors, aim)
            return program

        with self._declining():
            for aim in (*AIMS, 0.0):
                self.program = compile_program(capture(aim), run_eagerly)
                self.settings.on_phase("check")
                self.verdict = self._judge(baselines[0])
                if self.verdict.right or not self.program.narrow_inputs:
                    break
            while self.verdict.problem and round_less(self.program, self.verdict.problem):
                self.verdict = self._judge(baselines[0])
        if not self.verdict.right:
            raise failure(f"The compiled model differs from eager: {self.verdict.problem}", self.settings)
        written = {storage_address(tensors[place]) for place in self.written}
        self._watched = [
            place for place, each in enumerate(tensors) if place not in self.weights or storage_address(each) in written
        ]
        self._watched_weights = [place for place in self._watched if place in self.weights]
        self._watched_arguments = [place for place in self._watched if place not in self.weights]
        self._storages = None, set()

    def _capture(self, tensors: Sequence[Tensor]) -> Program:
        self._run: Callable[[Sequence[Tensor], Run], Sequence[Any]]
        # The check runs this graph too, and must get the same backend for attention.
        if self.trains and (joint := lower_with_backward(graph := without_known_masks(self.graph), tensors)):
            self.graph = graph
            gated = with_gates(import_joint(joint, self.weights, tensors), tensors)
            return self._as_autograd_op(TrainingProgram(gated, tensors, self.settings), joint.mutated, tensors)
        self.trains, self._differentiated, self.graph = False, [], without_grad_switches(self.graph)
        # Buffers made in inference mode could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad():
            lowered = lower(self.graph, tensors)
        captured = replace(import_fx(lowered.graph, self.weights), keyed_inputs=self._keyed_inputs)
        self.written, self._run, self._results = lowered.mutated, lowered.call, captured.results
        return Program(captured, list(tensors), self.settings)

    def _as_autograd_op(self, program: TrainingProgram, written: list[int], tensors: Sequence[Tensor]) -> Program:
        differentiable = Differentiable(program, self.graph, self.weights, self.notes)
        self.written, self._run = written, lambda tensors, program: differentiable(tensors)
        self._differentiated = [place for place, each in enumerate(tensors) if each.requires_grad]
        return program

    def _baseline(self, tensors: Sequence[Tensor] | None) -> Baseline:
        trial = self.trial(tensors)
        make_room_for_check()
        with self.modes():
            try:
                baseline = Baseline(self.graph, trial, self._dtypes)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise BadInputs from error
            baseline.compute_reference()
        self.caveat = baseline.caveat
        return baseline

    def _judge(self, baseline: Baseline) -> Verdict:
        with self.modes():
            return baseline.judge(baseline.run(self.run_unchecked), self.program.max_error)

    def _are_right(self, baseline: Baseline, tensors: Sequence[Tensor], outputs: list[Tensor]) -> bool:
        """For the outputs of a plan that writes to no input."""
        results = self._run(tensors, lambda inputs: [result_of(each, inputs, outputs) for each in self._results])
        return baseline.judge([each for each in results if isinstance(each, Tensor)]).right

    @contextlib.contextmanager
    def _declining(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise Declined("unsupported", SHORT_OF_MEMORY) from None
        except UnsupportedGraphError as error:
            raise Declined("unsupported", summarize(error)) from None
        except BadInputs:
            raise
        except Exception as error:
            if isinstance(error, NbtuneError) and self.settings.strict:
                raise
            raise failure(f"The graph did not compile: {summarize(error)}", self.settings) from error


def failure(reason: str, settings: Settings) -> Exception:
    if settings.strict:
        return KernelError(f"{reason.rstrip('.')}. Leave out strict=True to run it eagerly.")
    return Declined("failed", reason)
