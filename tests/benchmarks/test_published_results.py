"""The committed results agree with the docs, and the committed config still serves today's plans."""

import json
import statistics
from dataclasses import replace
from pathlib import Path

import torch

import nbtune
from autotune.config import ConfigStore, StoredChooser
from benchmarks.chart import draw
from benchmarks.summary import problems
from benchmarks.workloads import WORKLOADS
from compiler.device import TARGETS
from compiler.module import controller_of

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "h100.json"


def test_the_docs_and_the_chart_give_the_recorded_figures(tmp_path):
    entries, page = json.loads(RESULTS.read_text())["workloads"], (ROOT / "docs" / "performance.md").read_text()
    assert not [problem for entry in entries.values() for problem in problems(entry)]
    gains = {name: entries[name]["inductor_ms"] / entries[name]["nbtune_ms"] for name in WORKLOADS}
    draw(RESULTS, tmp_path / "speed.svg")
    for name, gain in gains.items():
        assert f"| {gain:.2f}x |" in next(line for line in page.splitlines() if line.startswith(f"| `{name}`"))
        assert all(f">{gain:.2f}<" in (folder / "speed.svg").read_text() for folder in (tmp_path, ROOT / "docs"))
    headline = f"**{statistics.geometric_mean(gains.values()):.2f}x**"
    assert headline in page and headline in (ROOT / "README.md").read_text()


@torch.no_grad()
def test_the_committed_config_has_a_winner_for_each_kernel_of_resnet18():
    from torchvision.models import resnet18

    fast = nbtune.compile(resnet18().eval().half(), torch.randn(1, 3, 224, 224).half(), freeze=True, strict=True)
    store = ConfigStore.open(RESULTS.with_name("h100.tuned.json"), must_exist=True)
    h100 = replace(TARGETS["sm90"], name=json.loads(RESULTS.read_text())["device"])
    specs = [spec for spec, _ in controller_of(fast).programs[0].executable.plan.tunable()]
    assert len(specs) > 10 and all(StoredChooser(store).kernel(spec, h100).best for spec in specs)
    assert not store.warnings
