"""Measurements that import no torch, so that their processes start at once."""

import os
import subprocess
import sys
import time

from benchmarks.processes import Step


def take_turns(steps, turns):
    turns.record(step=Step.COMPILE, began=0.0, ended=time.monotonic(), setting=os.environ.get("SAMPLE_SETTING"))
    for step in steps:
        turns.enter(step)
        began = time.monotonic()
        time.sleep(0.3)
        turns.record(step=step, began=began, ended=time.monotonic())


def hang_in_turn(_, turns):
    turns.enter(Step.TIME)
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
    turns.record(worker=worker.pid)
    time.sleep(60)


def crash_in_turn(_, turns):
    turns.enter(Step.TIME)
    os._exit(7)
