import json

import torch

from benchmarks import pipeline
from tests.pipelines.test_jobs import Painter


def tiny(device):
    return Painter(), torch.no_grad()(lambda pipe: pipe("a cat").numpy())


def test_a_picture_is_timed_and_compared_with_eagers(tmp_path):
    options = ["--parts", "cold", "--pipeline", f"{__name__}:tiny", "--device", "cpu", "--output", str(tmp_path)]
    assert pipeline.main(options) == 0
    [entry] = json.loads((tmp_path / "cpu-pipeline.json").read_text())["workloads"].values()
    assert entry["cold_first_seconds"] > entry["cold_seconds"] > 0 and entry["cold_pixel_gap"] < 1e-6
    assert len(entry["cold_modules"]) == 2 and not entry["cold_calls"]["eager"]
