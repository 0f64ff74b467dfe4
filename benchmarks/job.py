"""What to measure on one workload, and the processes that this takes."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Task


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

    def tasks(self, timeout: float) -> list[Task]:
        tasks = [Task(self.workload, "nbtune", "benchmarks.ours:measure", self, timeout + self.budget)]
        if self.inductor:
            # Dynamo reads this setting too, where `options=` does not reach.
            freezing = {"TORCHINDUCTOR_FREEZING": str(int(self.freeze))}
            tasks.append(Task(self.workload, "inductor", "benchmarks.inductor:measure", self, timeout, freezing))
        if self.replay:
            tasks.append(Task(self.workload, "replay", "benchmarks.ours:replay", self, timeout))
        return tasks
