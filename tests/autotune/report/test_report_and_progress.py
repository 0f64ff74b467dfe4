import contextlib
import io
import json
import math
import sys

from autotune.report import progress
from autotune.report.report import KernelReport, Report
from compiler.engine.settings import Fallback
from compiler.ir.graph import Origin


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_to_dict_is_strict_json_with_the_promised_fields():
    kernel = KernelReport("matmul-0", "matmul", "linear", {"m": 2}, "float16", 3, "tiled", {}, [Origin("a.py", 4)], "")
    fallback = Fallback("unsupported", "aten.sort", "a.py:5", "no lowering")
    report = Report("Net", mode="gpu", error=math.inf, kernels=[kernel] * 50, fallbacks=[fallback], kernel_trials=2)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data.keys() >= {"triton_kernels", "library_calls", "config_match", "speedup"}
    assert data["fallbacks"] == [{"kind": "unsupported", "op": "aten.sort", "where": "a.py:5", "reason": "no lowering"}]
    assert (data["trials"], data["kernels"][0]["origins"][0]["line"]) == (2, 4)
    assert "aten.sort at a.py:5" in str(report) and len(str(report).splitlines()) < 20


def test_a_terminal_gets_a_bar_and_a_pipe_gets_nothing(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    shown = []
    for stream in (Terminal(), io.StringIO()):
        monkeypatch.setattr(sys, "stderr", stream)
        with progress.publishing() as publisher:
            publisher.update(phase="kernels", fraction=0.5, remaining=30, trials=12, best_ms=0.125)
        shown.append(stream.getvalue())
    assert "Tuning kernels" in shown[0] and "12 trials, best 0.125 ms, 30 s left" in shown[0]
    assert shown[1] == ""


def test_an_offered_view_is_opened_and_closed_unless_someone_listens(monkeypatch):
    seen, heard = [], []

    @contextlib.contextmanager
    def view():
        yield lambda event: seen.append(event.phase)
        seen.append("closed")

    monkeypatch.setattr(progress, "find_view", lambda name: view)
    with progress.publishing() as publisher:
        publisher.update(phase="plan")
    with progress.listening(heard.append), progress.publishing() as publisher:
        publisher.update(phase="build")
    assert seen == ["plan", "closed"] and [event.phase for event in heard] == ["build"]
