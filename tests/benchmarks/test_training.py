import json

import pytest
import torch
from torch import nn

from benchmarks import training
from benchmarks.trainees import Trainee


def tiny():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
    return Trainee(model, lambda: (torch.randn(4, 8), torch.randint(3, (4,))), torch.optim.AdamW)


@pytest.mark.slow
def test_each_way_of_compiling_follows_eagers_losses(tmp_path):
    name = f"{__name__}:tiny"
    assert training.main([name, "--steps", "8", "--profile", "--device", "cpu", "--output", str(tmp_path)]) == 0
    entry = json.loads((tmp_path / "cpu-training.json").read_text())["workloads"][name]
    assert entry["calls"] == {"compiled": 8, "eager": 0} and len(entry["nbtune_losses"]) == 8
    assert all(entry[f"{part}_ms"] > 0 for part in ("eager", "nbtune", "model")) and entry["loss_gap"] < 0.01
