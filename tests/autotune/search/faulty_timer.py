"""Timers for real worker processes, whose candidates misbehave as their variant's name says."""

import ctypes
import os
import time
from pathlib import Path


class FaultyTimer:
    """Its time is its process id, which shows when a worker was replaced."""

    def __init__(self):
        self.poisoned = False

    def prepare(self, spec, device):
        self.spec = spec
        if spec.get("too_big"):
            raise MemoryError("no room for the test data")

    def time_us(self, candidate):
        match candidate.variant:
            case "hang":
                if marker := self.spec.get("marker"):
                    Path(marker).touch()
                time.sleep(600)
            case "segfault":
                ctypes.string_at(0)
            case "exit":
                print("last words", flush=True)
                os._exit(3)
            case "memory":
                bytearray(1 << 60)
            case "wrong":
                raise ValueError("its error is 1.0e+00")
            case "poison":
                self.poisoned = True
                raise RuntimeError("an illegal memory access was encountered")
        return float(os.getpid())

    def recover(self):
        return not self.poisoned
