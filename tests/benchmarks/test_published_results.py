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
from compiler.frontend import controller_of
from compiler.ir.device import TARGETS

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "h100.json"
PAGE = (ROOT / "docs" / "performance.md").read_text()


def entries(kind):
    return json.loads(RESULTS.with_stem(f"h100{kind}").read_text())["workloads"]


def is_in_docs(name, text):
    return any(line.startswith(f"| `{name}`") and f"| {text} |" in line for line in PAGE.splitlines())


def test_the_docs_and_the_chart_give_the_recorded_figures(tmp_path):
    frozen = entries("")
    assert not [problem for entry in frozen.values() for problem in problems(entry)]
    gains = {name: frozen[name]["inductor_ms"] / frozen[name]["nbtune_ms"] for name in WORKLOADS}
    draw(RESULTS, tmp_path / "speed.svg")
    for name, gain in gains.items():
        assert f"| {gain:.2f}x |" in next(line for line in PAGE.splitlines() if line.startswith(f"| `{name}`"))
        assert all(f">{gain:.2f}<" in (folder / "speed.svg").read_text() for folder in (tmp_path, ROOT / "docs"))
    headline = f"**{statistics.geometric_mean(gains.values()):.2f}x**"
    assert headline in PAGE and headline in (ROOT / "README.md").read_text()


@torch.no_grad()
def test_the_committed_config_has_a_winner_for_each_kernel_of_resnet18():
    from torchvision.models import resnet18

    fast = nbtune.compile(resnet18().eval().half(), torch.randn(1, 3, 224, 224).half(), freeze=True, strict=True)
    store = ConfigStore.open(RESULTS.with_name("h100.tuned.json"), must_exist=True)
    h100 = replace(TARGETS["sm90"], name=json.loads(RESULTS.read_text())["device"])
    specs = [spec for spec, _ in controller_of(fast).programs[0].executable.plan.tunable()]
    assert len(specs) > 10 and all(StoredChooser(store).kernel(spec, h100).best for spec in specs)
    assert not store.warnings


def test_the_other_runs_beat_inductor_and_are_in_the_docs():
    frozen = entries("")
    others = {name: entry for name, entry in frozen.items() if entry["inductor_ms"] and name not in WORKLOADS}
    for name, entry in (*entries("-unfrozen").items(), *others.items()):
        gain = entry["inductor_ms"] / entry["nbtune_ms"]
        assert not problems(entry) and gain >= 1 and is_in_docs(name, f"{gain:.2f}x")
    for name, entry in entries("-max-autotune").items():
        theirs, ours = entry["inductor_ms"], frozen[name]["nbtune_ms"]
        assert not problems(entry) and is_in_docs(name, f"{theirs:#.3g} | {ours:#.3g} | {theirs / ours:.2f}x")


def test_the_docs_own_up_to_each_unfrozen_model_over_its_limit():
    frozen, over = entries(""), []
    for name in WORKLOADS:
        entry = entries("-unfrozen")[name]
        floor = max(frozen[name]["nbtune_ms"], entry["guard_ms"])
        limit = max(1.15 * floor, floor + 0.15)
        assert is_in_docs(name, f"{entry['guard_ms']:#.3g} | {limit:#.3g}")
        if entry["nbtune_ms"] > limit:
            over.append(name)
    assert over == ["sd15-controlnet"] and "**Stable Diffusion misses its limit**" in PAGE


def test_the_docs_give_the_start_up_times_and_own_up_to_each_slow_one():
    over = []
    for name, entry in entries("-startup").items():
        share, warm = entry["cold"]["seconds"] / entry["inductor_first_call_seconds"], entry["warm"]
        beyond, saved = warm["seconds"] - warm["phase_seconds"]["capture"], entry["saved"]
        assert share <= 0.5 and saved["seconds"] <= 2 and not saved["builds"]
        assert all(is_in_docs(name, text) for text in (f"{share:.0%}", f"{beyond:.1f}", f"{saved['seconds']:.1f}"))
        assert not any(entry[start][count] for start in ("warm", "rerun") for count in ("builds", "trials"))
        if beyond > 2:
            over.append(name)
    assert over == ["swin-t-b8"] and "**Swin-T misses the warm target.**" in PAGE


def test_training_and_generation_beat_eager_and_are_in_the_docs():
    for name, entry in entries("-training").items():
        step = " | ".join(format(entry[f"{each}_ms"], "#.3g") for each in ("eager", "inductor", "nbtune"))
        passes = " | ".join(format(entry[f"{each}_passes_ms"], "#.3g") for each in ("inductor", "nbtune"))
        gain = entry["eager_ms"] / entry["nbtune_ms"]
        assert gain > 1 and is_in_docs(name, f"{step} | {gain:.2f}x | {passes} | {entry['loss_gap']:.1e}")
    for name, entry in entries("-generation").items():
        eager, inductor, ours = (entry[f"{each}_tokens_per_s"] for each in ("eager", "inductor", "nbtune"))
        assert ours > eager and entry["equal_tokens"] == entry["tokens"]
        assert is_in_docs(name, f"{eager} | {inductor} | {ours} | {ours / inductor:.2f}x")
