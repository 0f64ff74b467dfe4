"""A worker's timer that checks candidates in the interpreter."""

import torch

from compiler.engine.bench import Bench
from compiler.fusion.spec import KernelSpec


class InterpretingTimer:
    """Each candidate is faster than the one before."""

    def __init__(self):
        self.time = 100.0

    def prepare(self, spec, device):
        self.bench = Bench(KernelSpec.from_json(spec), torch.device("cpu"))

    def time_us(self, candidate):
        self.bench.load(candidate)()
        self.time -= 1
        return self.time

    def recover(self):
        return True
