"""Stations for the tests. Each leaves a line for every trial that it begins."""

import json
import os
import signal
from pathlib import Path

from benchmarks.recorded_station import RecordedStation

A100 = {"name": "Half as fast", "arch": "sm80", "processors": 108, "shared_bytes": 166_912}


def journal():
    return Path(os.environ["RAY_TMPDIR"], "trials.jsonl")


def is_on_head():
    import ray

    here = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == here and "node:__internal_head__" in node["Resources"] for node in ray.nodes())


class Journaling(RecordedStation):
    build_seconds = 0.05

    def time_kernel(self, spec, variant, knobs):
        with journal().open("a") as lines:
            lines.write(json.dumps([os.getpid(), json.dumps([spec, variant, knobs])]) + "\n")
        self.on_trial()
        return super().time_kernel(spec, variant, knobs)

    def on_trial(self):
        pass


class TwoKinds(Journaling):
    def describe(self):
        self.slowness = 1 if is_on_head() else 2
        return super().describe() | ({} if self.slowness == 1 else {"device": A100})

    def time_us(self, *args):
        return self.slowness * super().time_us(*args)


class KilledOnce(Journaling):
    def on_trial(self):
        if len(journal().read_text().splitlines()) > 6:
            try:
                journal().with_suffix(".killed").touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


class StuckOffHead(Journaling):
    """So that the second node has trials in flight whenever it dies."""

    def describe(self):
        self.build_seconds = 0.05 if is_on_head() else 600
        return super().describe()
