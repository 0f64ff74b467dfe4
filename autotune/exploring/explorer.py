"""Times a change of a knob or a fusion in the whole model, and keeps it there and in the config."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from autotune.config import ConfigStore, GraphEntry, KernelEntry, StoredChooser
from autotune.config.entries import Entry
from autotune.exploring.bench import Bench
from autotune.exploring.change import Attempt, Change
from autotune.exploring.kernel import ExploredKernel, known_trials
from autotune.measure import timing
from autotune.measure.speedup import FULL_SECONDS, QUICK_GRACE, compare_with_eager
from autotune.report import reporting
from autotune.report.report import Report
from autotune.search.model_study import timed_options
from autotune.search.plans import Plans
from autotune.search.stored import tunable
from compiler.engine.executable import Executable
from compiler.engine.program import Program
from compiler.ir.device import target_device
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate
from compiler.support.draws import private_draws
from compiler.support.errors import KernelError, UsageError

if TYPE_CHECKING:
    from compiler.frontend import Controller

_ENTRY_SECONDS = 0.1


class Explorer:
    """The state behind the widgets. It refers to the model weakly, since a notebook keeps its widgets for good."""

    def __init__(self, controller: Controller, chooser: StoredChooser, report: Report) -> None:
        if not report.kernels:
            raise UsageError(f"There is nothing to explore yet: {report.model} has no compiled kernels.")
        self.report = report
        self.attempts: list[Attempt] = []
        self.kernels: dict[str, ExploredKernel] = {}
        """By signature, the weightiest first."""
        self.fusions: dict[str, bool] = {}
        """Those that apply to this model, and whether each is on."""
        self.searched = [trials for name, study in report.studies.items() if (trials := timed_options(name, study))]
        """For each graph, its search's trials: which options were on, and the time."""
        self.times_plans = controller.settings.executor != "interpreter"
        self._controller: Callable[[], Controller | None] = weakref.ref(controller)
        self._chooser = chooser
        self.views: weakref.WeakSet[Any] = weakref.WeakSet()
        """The widgets that show this explorer."""
        self._bench = Bench(str(controller.torch_device))
        with self._plans() as plans:
            self.times_kernels = any(each.program.device.is_gpu for each in plans)
            self._read(plans)

    def time_alone(
        self, kernel: ExploredKernel, candidates: Sequence[Candidate], on_step: Callable[[int], None] | None = None
    ) -> None:
        """Check and time them in the worker, and add them to the kernel's trials."""
        if not self.times_kernels:
            raise UsageError("A kernel's knobs can be timed only on a GPU. Try the fusions instead.")
        for candidate in candidates:
            if objection := registry.objection(kernel.spec, candidate, kernel.device):
                raise UsageError(f"These knobs cannot run: {objection}. Choose others.")
        for done, (candidate, outcome) in enumerate(self._bench.time(kernel, candidates), 1):
            kernel.trials[candidate] = outcome
            if on_step:
                on_step(done)

    def attempt(self, change: Change) -> Attempt:
        """Build it, check it and time it against the plan in use, which stays in use."""
        self._verify_in_worker(change, again=True)
        with self._plans() as plans:
            rivals, runs = _assemble(plans, change), self._model.programs
            before = [program.executable for program in runs]
            after = [rivals.get(program, program.executable) for program in runs]
            times = self._time({"before": before, "after": after}, FULL_SECONDS) if self.times_plans else {}
        self.attempts.append(Attempt(change, (_launches(before), _launches(after)), **times))
        return self.attempts[-1]

    def keep(self, change: Change) -> None:
        """Check the whole model with it, use it from now on, and write it to the config. After an error, none of it."""
        if not self.times_plans:
            raise UsageError("A config holds only what was timed, and the interpreter is not. Leave out `executor`.")
        self._verify_in_worker(change, again=False)
        report, controller = self.report, self._model
        on_disk = ConfigStore.open(self._chooser.store.path)  # Others may have written to it since.
        with self._plans() as plans:
            self._check_no_later_result(plans, on_disk)
            with self._installed(_assemble(plans, change)):
                comparison = compare_with_eager(controller, FULL_SECONDS, QUICK_GRACE)
                stays_eager = report.mode == "eager" and comparison.favours_eager
                entries = [(each.program.device, entry) for each in plans for entry in self._entries(each, stays_eager)]
                for device, entry in entries:
                    on_disk.record(device, entry)
                on_disk.save()
            for device, entry in entries:
                self._chooser.store.record(device, entry)
            report.mode, report.config, report.config_match = reporting.mode_of(controller), str(on_disk.path), "exact"
            report.tuning_gain = report.untuned_ms = None
            defaults = {kernel.signature: kernel.default_us for kernel in report.kernels if kernel.default_us}
            reporting.add_plan(report, controller, self._chooser, defaults)
            reporting.add_times(report, comparison)
            self._read(plans)
            if stays_eager:
                reporting.prefer_eager(report, controller, comparison)

    def close(self) -> None:
        self._bench.close()

    def retire(self) -> None:
        """Let go of the model, when a newly compiled one takes its variable."""
        self._controller = lambda: None
        self.close()

    @property
    def _model(self) -> Controller:
        if (controller := self._controller()) is None:
            raise UsageError(
                "This explorer's model is gone, or was compiled again. Call report.explore() on the new one."
            )
        return controller

    @contextmanager
    def _plans(self) -> Iterator[list[Plans]]:
        """Context manager that gives each graph's `Plans`. A model that went back to eager is compiled meanwhile."""
        controller = self._model
        if (mode := controller.compilation.mode_left) is not None:
            raise UsageError(f"The model has left the {mode} mode that it was compiled in. Call .{mode}() on it first.")
        note = reporting.forget_eager(self.report, controller)
        try:
            if not controller.programs:
                controller.check()
            if not (programs := dict.fromkeys(controller.programs)):
                raise KernelError("The model no longer compiles. Its report says why.")
            with torch.no_grad(), private_draws():
                yield [Plans(program, self._chooser, controller.settings.disable) for program in programs]
        finally:
            if note and self.report.mode == "eager" and controller.programs:
                controller.prefer_eager(note)

    def _read(self, plans: Sequence[Plans]) -> None:
        found: dict[str, ExploredKernel] = {}
        reported = {kernel.signature: kernel for kernel in self.report.kernels}
        for each in plans:
            device, executable = each.program.device, each.program.executable
            self.fusions |= {name: name not in executable.disabled for name in sorted(each.options)}
            if self.times_kernels and not device.is_gpu:
                continue
            shown = device if device.is_gpu else target_device(self._model.settings.target or "sm90")
            picks = executable.picks
            for spec, _ in tunable(executable.plan, shown):
                name = spec.signature
                trials = known_trials(self._chooser.kernel(spec, device), self.report.studies.get(name))
                trials |= self.kernels[name].trials if name in self.kernels else {}
                current = picks[name] if device.is_gpu else registry.suggestions(spec, shown)[0]
                if use := reported.get(name):
                    found[name] = ExploredKernel(spec, use.count, use.origins, shown, current, trials)
        self.kernels = {name: found[name] for name in reported if name in found}

    def _check_no_later_result(self, plans: Sequence[Plans], on_disk: ConfigStore) -> None:
        stored = StoredChooser(on_disk)
        for program in (each.program for each in plans if not self.report.save_error):
            if stored.graph(program.key, program.device) not in (
                None,
                self._chooser.graph(program.key, program.device),
            ):
                raise UsageError(
                    f"Not kept, since {on_disk.path.name} now has a later result for this model, which would be lost. "
                    "Compile the model with that config, and explore that."
                )

    def _verify_in_worker(self, change: Change, again: bool) -> None:
        """Run the change's kernels in the worker first, since a faulty one could end this process's CUDA context."""
        for signature, candidate in change.picks.items():
            kernel = self.kernels[signature]
            wanted = [each for each in dict.fromkeys([kernel.current, candidate]) if again or each not in kernel.times]
            self.time_alone(kernel, wanted)
            if candidate not in kernel.times:
                raise KernelError(f"These knobs failed: {kernel.trials[candidate].reason}. The model is unchanged.")

    def _time(self, rivals: Mapping[str, Sequence[Executable]], seconds: float) -> dict[str, timing.Timing]:
        calls = {name: _replayer(executables) for name, executables in rivals.items()}
        return timing.time_calls(calls, self._model.torch_device, limit=seconds, grace=QUICK_GRACE)

    @contextmanager
    def _installed(self, rivals: Mapping[Program, Executable]) -> Iterator[None]:
        controller, before = self._model, {program: program.executable for program in rivals}
        try:
            for program, executable in rivals.items():
                program.install(executable)
            problem = controller.check().problem
            if problem or not controller.programs:
                raise KernelError(f"Not kept, since the model then differs from eager: {problem or 'it did not run'}.")
            yield
        except BaseException:
            for program, executable in before.items():
                program.install(executable)
            controller.check()  # So that its verdict is that of the plan in use.
            raise

    def _entries(self, plans: Plans, eager_faster: bool) -> Iterator[Entry]:
        program, executable = plans.program, plans.program.executable
        time_us = 1e3 * self._time({"kept": [executable]}, _ENTRY_SECONDS)["kept"].ms
        stored = self._chooser.graph(program.key, program.device)
        yield replace(
            stored or GraphEntry(key=program.key, time_us=time_us, label=self.report.model),
            time_us=time_us,
            disabled=plans.point_of(executable).disabled,
            picks=plans.stored_picks(executable),
            eager_faster=eager_faster,
            formats=program.narrowing.stored if program.narrowing else None,
        )
        for spec, _ in tunable(executable.plan, program.device):
            if (kernel := self.kernels.get(spec.signature)) and kernel.times:
                new, old = KernelEntry.of(spec, kernel.times, kernel.trials), self._chooser.kernel(spec, program.device)
                yield replace(old, best=new.best, tried=old.tried | new.tried) if old else new


def _assemble(plans: Sequence[Plans], change: Change) -> dict[Program, Executable]:
    rivals = {}
    for each in plans:
        present = each.point_of(each.baseline)
        if (point := change.applied_to(present, each.options)) != present:
            rivals[each.program] = rival = each.assemble(point)
            if any(rival.picks.get(name, pick) != pick for name, pick in change.picks.items()):
                raise KernelError("On the model's own values these knobs round more than eager does. Choose others.")
    return rivals


def _replayer(executables: Sequence[Executable]) -> timing.Call:
    replays: list[timing.Call] = [executable.replay for executable in executables]
    return replays[0] if len(replays) == 1 else lambda: [replay() for replay in replays]


def _launches(executables: Sequence[Executable]) -> int:
    return sum(executable.triton_kernels + executable.library_calls for executable in executables)
