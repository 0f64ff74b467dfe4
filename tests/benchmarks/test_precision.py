import json

import pytest
import torch
from torch import nn

from benchmarks import precision, quality


def tiny(device):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)).eval().to(device)
    return model, lambda: (torch.randn(4, 32, device=device),)


@pytest.mark.slow
def test_it_gives_the_gain_over_the_full_precision_plan(tmp_path):
    name = f"{__name__}:tiny=int8"
    assert precision.main([name, "--budget", "0.1", "--device", "cpu", "--output", str(tmp_path)]) == 0
    entry = json.loads((tmp_path / "cpu-precision.json").read_text())["workloads"][name]
    assert entry["gain"] == pytest.approx(entry["full_ms"] / entry["nbtune_ms"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", quality.CASES)
@pytest.mark.parametrize("format", ["float8", "int8"])
def test_pretrained_models_keep_their_bound_on_other_inputs(name, format):
    figures = quality.measure(quality.CASES[name](), format)
    assert not figures["eager_calls"]
    if "perplexity" in figures:
        assert figures["perplexity"] <= 1.02 * figures["full_perplexity"]
    else:
        assert figures["error"] <= figures["max_error"]
    assert figures["narrow_layers"] or name.startswith("resnet")
