import subprocess
import sys
import time

import pytest
import torch

from benchmarks import summary
from benchmarks.memory import MemoryMeter
from benchmarks.subject import Subject

MB = 1 << 20


def test_the_limits_follow_from_eagers_peak(monkeypatch):
    memory = {"reserved": 1000 * MB, "others": 5000 * MB}
    readings = {
        "synchronize": lambda: None,
        "reset_peak_memory_stats": lambda: None,
        "current_device": lambda: 0,
        "memory_reserved": lambda: memory["reserved"],
        "max_memory_reserved": lambda: memory["reserved"],
        "device_memory_used": lambda device: sum(memory.values()),
    }
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, reading)
    subject = Subject("tests.benchmarks.samples:tiny", "cpu", turns=None)
    meter = MemoryMeter(subject)

    meter.begin()
    meter.include_workers()
    memory["others"] += 3000 * MB
    time.sleep(0.3)
    memory["others"] -= 3000 * MB
    meter.end("tuning")
    meter.measure_call("call", subject.model, prepared_bytes=10 * MB)

    figures = meter.figures()
    assert figures["tuning"] == {"peak_mb": 4000, "limit_mb": 2 * 1000 + 1536, "within": False}
    assert figures["call"]["limit_mb"] == 1000 + 10 + 128 + 4 * (2 * 3 * 16 * 16 + 2 * 16) / MB
    assert summary.problems({"memory": figures}) == ["tuning takes too much memory"]


@pytest.mark.gpu
def test_another_process_on_the_gpu_is_counted():
    meter = MemoryMeter(Subject("tests.benchmarks.samples:tiny", "cuda", turns=None))
    meter.begin()
    meter.include_workers()
    worker = "import time, torch; held = torch.empty(1 << 30, dtype=torch.uint8, device='cuda'); time.sleep(0.3)"
    subprocess.run([sys.executable, "-c", worker], check=True)
    meter.end("tuning")
    assert meter.figures()["tuning"]["peak_mb"] >= 1024
