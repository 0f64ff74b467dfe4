"""What to measure on one workload, and the processes that this takes."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Task

_CACHES = ("NBTUNE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def caches_in(folder: Path) -> dict[str, str]:
    """The environment of a process that keeps all its caches there."""
    return {name: str(folder / name) for name in _CACHES}


@dataclass(frozen=True)
class Job:
    workload: str
    device: str
    freeze: bool
    budget: float
    """Seconds of tuning. At 0 there is none."""
    config: Path | None
    """None stands for the default plan."""
    inductor: str | None
    """Inductor's mode, if it is timed."""
    replay: bool
    memory: bool
    profile: bool
    startup: bool
    """Time the way to the first answer, from empty caches and from warm ones."""

    def tasks(self, timeout: float, empty_folder: Path) -> list[Task]:
        def caches(owner: str) -> dict[str, str]:
            return caches_in(empty_folder / owner) if self.startup else {}

        starts = {"cold": "ours:start_cold", "warm": "ours:start_warm", "saved": "loading:start_saved"}
        ours = starts if self.startup else {"nbtune": "ours:measure"}
        tasks = [
            Task(self.workload, name, f"benchmarks.{function}", self, timeout + self.budget, caches("nbtune"))
            for name, function in ours.items()
        ]
        if self.inductor:
            # Dynamo reads this setting too, where `options=` does not reach.
            settings = {"TORCHINDUCTOR_FREEZING": str(int(self.freeze))} | caches("inductor")
            tasks.append(Task(self.workload, "inductor", "benchmarks.inductor:measure", self, timeout, settings))
        if self.replay:
            tasks.append(Task(self.workload, "replay", "benchmarks.ours:replay", self, timeout))
        return tasks
