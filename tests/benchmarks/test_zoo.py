"""The zoo's command on one tiny model, and its workers on models that misbehave."""

import json
import os

import pytest
import torch

from benchmarks.zoo import models
from benchmarks.zoo.command import main
from benchmarks.zoo.outcome import Outcome, summary, totals
from benchmarks.zoo.specimen import Specimen, images
from benchmarks.zoo.trial import Conditions, try_model
from benchmarks.zoo.workers import run_all


def test_one_model_is_compiled_and_reported(device, tmp_path, capsys):
    assert main(["vit_tiny_*", "--device", device, "--jobs", "1", "--json", str(tmp_path / "zoo.json")]) == 0
    (model,) = json.loads((tmp_path / "zoo.json").read_text())["models"]
    assert (model["status"], model["one_graph"], model["frozen"]) == ("right", True, True)
    assert 0 < model["generated_ops"] <= model["ops"] and "1 models tried, 0 skipped" in capsys.readouterr().out
    assert model["sizes"][0].startswith("5x3x64x64") and (model["traces"], model["eager_calls"]) == (1, 0)


class Unrolled(torch.nn.Module):
    def forward(self, x):
        return sum(x[row].sin() for row in range(len(x)))


class Square(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.det(x @ x.mT / 8 + torch.eye(x.size(2), device=x.device))


def test_further_sizes_tell_the_traces_and_what_is_not_padded(device, monkeypatch):
    layers = {
        "plain": torch.nn.Conv2d(3, 4, 3),
        "unrolled": Unrolled(),
        "square": Square(),
    }
    monkeypatch.setattr(models, "build", lambda name, *_: Specimen(layers[name].to(device), (images(3, 8, 8),)))
    outcomes = [try_model(name, Conditions(device, torch.float32)) for name in layers]
    assert [(each.status, each.traces) for each in outcomes] == [("right", 1), ("right", 2), ("right", 1)]
    assert outcomes[0].sizes == ["5x3x12x14 float32", "3x3x10x10 float32"] and not outcomes[0].unpadded
    total = totals(outcomes)
    assert (total["three_sizes"], total["one_trace"], total["unpadded_dimension"]) == (3, 2, 1)
    assert "aten._linalg_det.default (1)" in summary(outcomes).partition("Not padded")[2]


def test_names(capsys):
    assert len(set(models.NAMES)) >= 150 and models.select(["bert"]) == ["transformers/bert"]
    with pytest.raises(SystemExit):
        main(["no such model"])
    assert "--list" in capsys.readouterr().err


def _misbehave(name):
    return os._exit(3) if name == "dies" else Outcome(name, "right")


@pytest.mark.slow
def test_a_crash_costs_only_its_model():
    outcomes = list(run_all(_misbehave, ["dies", "lives"], jobs=1, timeout=120))
    assert [(each.name, each.status) for each in outcomes] == [("dies", "crashed"), ("lives", "right")]
    assert "exit code 3" in outcomes[0].problem and totals(outcomes)["no_failed_fallback"] == 1


def test_a_model_that_takes_too_long_is_stopped():
    (outcome,) = run_all(_misbehave, ["slow to import"], jobs=1, timeout=0.01)
    assert outcome.status == "crashed" and "timed out" in outcome.problem
