import json
import math

import pytest

from benchmarks import summary
from benchmarks.results import Results, short_name
from compiler.ir.device import Device
from compiler.support.errors import UsageError

GPU = Device("NVIDIA H100 80GB HBM3", "sm90", 132, 232_448)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (GPU.name, "h100"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("Tesla T4", "t4"),
    ],
)
def test_a_file_is_named_after_its_gpu(name, short):
    assert short_name(Device(name, "sm90", 1, 1)) == short


def test_a_run_replaces_its_own_workloads_and_keeps_the_others(tmp_path):
    path = tmp_path / "h100.json"
    first = Results(path, GPU, {"commit": "old"})
    first.add("kept", {"nbtune_ms": 1.0})
    first.add("again", {"nbtune_ms": 2.0, "inductor_ms": 3.0})
    second = Results(path, GPU, {"commit": "new"})
    second.add("again", {"nbtune_ms": 1.234567})
    second.add("again", {"error": math.inf})

    workloads = json.loads(path.read_text())["workloads"]
    assert (workloads["kept"]["commit"], workloads["kept"]["nbtune_ms"]) == ("old", 1.0)
    nothing = dict.fromkeys(["eager_ms", "inductor_ms", "error", "eager_error"])
    assert workloads["again"] == {"commit": "new", "nbtune_ms": 1.235, **nothing}


def test_another_kind_of_file_is_not_overwritten(tmp_path):
    path = tmp_path / "h100.json"
    path.write_text("<<<<<<< HEAD")
    with pytest.raises(UsageError, match="not a results file"):
        Results(path, GPU, {})
    assert path.read_text() == "<<<<<<< HEAD"


def test_a_wrong_answer_fails_the_run_and_counts_for_no_gain():
    right = {"inductor_ms": 3.0, "nbtune_ms": 2.0}
    wrong = {"inductor_ms": 9.0, "nbtune_ms": 1.0, "plan": "tuned", "problem": "its error is large"}
    assert summary.table({"right": right, "wrong": wrong}).endswith("geometric mean of 1: 1.50x")
    assert summary.problems(right) == []
    assert summary.problems(wrong) == ["the tuned plan is wrong: its error is large"]
