"""The committed config still serves today's plans."""

import json
from dataclasses import replace
from pathlib import Path

import torch

import nbtune
from autotune.config import ConfigStore, StoredChooser
from compiler.frontend import controller_of
from compiler.ir.device import TARGETS

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "h100.json"


@torch.no_grad()
def test_the_committed_config_has_a_winner_for_each_kernel_of_resnet18():
    from torchvision.models import resnet18

    fast = nbtune.compile(resnet18().eval().half(), torch.randn(1, 3, 224, 224).half(), freeze=True, strict=True)
    store = ConfigStore.open(RESULTS.with_name("h100.tuned.json"), must_exist=True)
    h100 = replace(TARGETS["sm90"], name=json.loads(RESULTS.read_text())["device"])
    specs = [spec for spec, _ in controller_of(fast).programs[0].executable.plan.tunable()]
    assert len(specs) > 10 and all(StoredChooser(store).kernel(spec, h100).best for spec in specs)
    assert not store.warnings
