"""The zoo's command on one tiny model, and its workers on models that misbehave."""

import json
import os

import pytest

from benchmarks.zoo import models
from benchmarks.zoo.command import main
from benchmarks.zoo.outcome import Outcome, totals
from benchmarks.zoo.workers import run_all


def test_one_model_is_compiled_and_reported(device, tmp_path, capsys):
    assert main(["vit_tiny_*", "--device", device, "--jobs", "1", "--json", str(tmp_path / "zoo.json")]) == 0
    (model,) = json.loads((tmp_path / "zoo.json").read_text())["models"]
    assert (model["status"], model["one_graph"], model["frozen"]) == ("right", True, True)
    assert 0 < model["generated_ops"] <= model["ops"] and "1 models tried, 0 skipped" in capsys.readouterr().out


def test_names(capsys):
    assert len(set(models.NAMES)) >= 150 and models.select(["bert"]) == ["transformers/bert"]
    with pytest.raises(SystemExit):
        main(["no such model"])
    assert "--list" in capsys.readouterr().err


def _misbehave(name):
    return os._exit(3) if name == "dies" else Outcome(name, "right")


def test_a_crash_costs_only_its_model():
    outcomes = list(run_all(_misbehave, ["dies", "lives"], jobs=1, timeout=120))
    assert [(each.name, each.status) for each in outcomes] == [("dies", "crashed"), ("lives", "right")]
    assert "exit code 3" in outcomes[0].problem and totals(outcomes)["no_failed_fallback"] == 1


def test_a_model_that_takes_too_long_is_stopped():
    (outcome,) = run_all(_misbehave, ["slow to import"], jobs=1, timeout=0.01)
    assert outcome.status == "crashed" and "timed out" in outcome.problem
