import json
import pkgutil
from types import SimpleNamespace

import pytest
import torch

from benchmarks import results
from benchmarks.sizes import WORKLOAD, main


def run_here(tasks, on_figures, on_failure):
    """A process of its own would take longer to import torch than the stream takes."""
    for task in tasks:
        turns = SimpleNamespace(enter=lambda step: None, record=lambda task=task, **figures: on_figures(task, figures))
        pkgutil.resolve_name(task.function)(task.argument, turns)


def test_a_stream_is_timed_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "run_tasks", run_here)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda is_on: None)
    small = "--cold 8 --timed 2 --memory-at 12 14 --layers 1 --width 32 --longest 9 --parts eager memory --device cpu"
    assert main([*small.split(), "--output", str(tmp_path)]) == 0
    entry = json.loads((tmp_path / "cpu-sizes.json").read_text())["workloads"][WORKLOAD]
    assert sum(entry["calls"].values()) == 10 and entry["calls"]["compiled"] > 1 and entry["events"]
    assert entry["nbtune_ms"] > 0 and entry["nbtune_stalls"] == len(entry["nbtune_stall_seconds"]) > 0
    assert entry["error"] < 1e-5 and list(entry["reserved_mb"]) == ["12", "14"] and entry["eager_ms"] > 0


@pytest.mark.parametrize("option", ["--timed=0", "--width=40", "--longest=4"])
def test_a_bad_option_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        main([option])
    assert "must be" in capsys.readouterr().err
