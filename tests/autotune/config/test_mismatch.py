import warnings

import pytest
import torch
from torch import nn

import nbtune
from autotune.config.errors import ConfigWarning


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    model, path = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), tmp_path_factory.mktemp("config") / "net.json"
    nbtune.autotune(model, torch.ones(4, 8), trials=1, config=path, freeze=True, strict=True)
    return model, path


@pytest.mark.parametrize(
    ("other", "why"), [(None, r"tuned with freeze=True"), (nn.Tanh(), r"another model.*Sequential")]
)
def test_a_config_that_matches_nothing_says_why(tuned, other, why):
    model, path = tuned
    with pytest.warns(ConfigWarning, match=why) as caught:
        report = nbtune.compile(other or model, torch.ones(4, 8), config=path, strict=True).report
    assert str(caught[0].message) in report.notes


def test_a_match_and_the_default_config_say_nothing(tuned):
    model, path = tuned
    with warnings.catch_warnings(action="error", category=ConfigWarning):
        for config in (path, None):
            report = nbtune.compile(model, torch.ones(4, 8), config=config, freeze=True, strict=True).report
            assert not any(".json" in note for note in report.notes)
