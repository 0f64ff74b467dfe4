"""The kernel level with real specs, builds, a worker process and the file. Only the timing is made up."""

from contextlib import closing
from functools import partial

import torch

from autotune.config import ConfigStore, StoredChooser
from autotune.search.budget import Budget, Limits
from autotune.search.kernel_level import KernelLevel
from autotune.search.kernel_search import KernelSearch
from autotune.workers.local import LocalWorker
from compiler.engine.choosing import start_builds
from compiler.engine.settings import Settings
from compiler.frontend import compile_model, controller_of
from compiler.ir.device import TARGETS


def test_candidates_are_built_checked_in_the_worker_and_chosen_from_the_file(tmp_path):
    controller = controller_of(compile_model(lambda x, y: (x @ y).relu(), Settings(strict=True)))
    controller.compilation.prepare(tuple(torch.randn(2, 32, 32).half()), {})
    device, path = TARGETS["sm90"], tmp_path / "tuned.json"
    chooser = StoredChooser(ConfigStore.open(path))
    level = KernelLevel(controller.programs[0].executable.plan.tunable(), device, chooser)
    with closing(
        LocalWorker("tests.autotune.search.interpreting_timer:InterpretingTimer", trial_seconds=120)
    ) as worker:
        KernelSearch(level.kernels, worker, partial(start_builds, device=device), 1, Budget(Limits(trials=3))).run()
    level.record(effort=1.0, versions="")
    chooser.store.save()
    (kernel,) = level.kernels
    assert len(kernel.study.times) == 3, [trial.user_attrs for trial in kernel.study.study.trials]
    assert StoredChooser(ConfigStore.open(path))("another-graph", device).pick(kernel.spec) == kernel.study.ranking()[0]
