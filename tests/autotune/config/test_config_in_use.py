"""The file under the real `compile` and `autotune`."""

import errno
import json
import os

import pytest
import torch

import nbtune
from autotune.config import ConfigError, ConfigStore, ConfigWarning, KernelEntry, StoredChooser, default_path
from compiler.frontend import controller_of
from compiler.ir.device import target_device
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate
from tests.autotune.config.samples import SCHEMA


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(16, 32, 3)

    def forward(self, x):
        return self.conv(x).relu() + 1


def compiled(batch=2, device="cpu", using=nbtune.compile, **options):
    model, x = Net().eval().to(device), torch.randn(batch, 16, 18, 18, device=device)
    fast = using(model, x, strict=True, **options)
    if device == "cpu":
        torch.testing.assert_close(fast(x), model(x))
    return fast


@pytest.fixture(scope="module")
def tuned_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "net.json"
    compiled(using=nbtune.autotune, trials=2, config=path)
    return path.read_text()


@pytest.fixture
def path(tmp_path, tuned_text):
    path = tmp_path / "net.json"
    path.write_text(tuned_text)
    return path


def test_the_file_fits_the_schema_and_names_no_place(tuned_text):
    assert "/" not in tuned_text and "test_config_in_use" not in tuned_text
    pytest.importorskip("jsonschema").validate(json.loads(tuned_text), SCHEMA)


def test_config_match_on_a_cpu(path, tuned_text):
    assert compiled(config=path).report.config_match == "exact"
    assert compiled(batch=4, config=path).report.config_match == "partial"
    assert nbtune.compile(torch.nn.GELU(), torch.ones(3), config=path, strict=True).report.config_match == "none"
    assert path.read_text() == tuned_text
    path.write_text(tuned_text.replace('"name": "CPU', '"name": "Another CPU'))
    assert compiled(config=path).report.config_match == "other_device"


KEYS = {
    True: ["941d2376-3f328676e44a", "cee438c0-891b5dbd25be"],
    False: ["afc49496-e078f25efde2", "fdfb482a-051482bc5951"],
}


def test_a_graph_keeps_the_key_that_users_files_know_it_by(freeze):
    """On every release of torch, though some leave a copy where a dropout was."""
    nn = torch.nn
    examples = [
        (nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)), (1, 8, 10, 10)),
        (nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True), (2, 8, 32)),
    ]
    fast = [nbtune.compile(model.eval(), torch.ones(shape), freeze=freeze, strict=True) for model, shape in examples]
    assert [program.key for each in fast for program in controller_of(each).programs] == KEYS[freeze]


def test_a_named_file_must_be_whole_but_the_default_need_not(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
    with pytest.raises(ConfigError, match="does not exist"):
        compiled(config=default_path())
    default_path().write_text("{")
    with pytest.raises(ConfigError, match="truncated"):
        compiled(using=nbtune.autotune, config=default_path())
    with pytest.warns(ConfigWarning, match="truncated"):
        assert compiled().report.config_match == "none"
    assert default_path().read_text() == "{"


def test_a_full_disk_still_gives_the_tuned_model(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(ConfigWarning, match="No space left"):
        fast = compiled(using=nbtune.autotune, trials=2, config=tmp_path / "net.json")
    assert "No space left" in fast.report.save_error
    assert {path.name for path in tmp_path.iterdir()} <= {".net.json.lock"}


def convolution(batch):
    [program] = controller_of(compiled(batch)).programs
    return next(spec for spec, _ in program.executable.plan.tunable() if spec.kind == "convolution")


def test_real_candidates_survive_the_file_and_reach_a_near_shape(tmp_path):
    gpu, spec, near = target_device("sm90"), convolution(2), convolution(3)
    *others, winner = [
        candidate
        for candidate in registry.suggestions(spec, gpu)
        if candidate.settings and registry.objection(near, candidate, gpu) is None
    ]
    out_of_range = Candidate(winner.variant, tuple((name, 2**40) for name in winner.knobs))
    store = ConfigStore.open(tmp_path / "net.json")
    store.record(gpu, KernelEntry.of(spec, {out_of_range: 1.0, winner: 2.0}, others))
    store.save()
    chooser = StoredChooser(ConfigStore.open(store.path))
    with pytest.warns(ConfigWarning, match=str(2**40)):
        assert chooser("any", gpu).pick(spec) == winner
    assert chooser("any", gpu).pick(near) == winner
    assert chooser.match_of(["any"]) == "partial"


@pytest.mark.gpu
def test_config_match_on_a_gpu(tmp_path):
    path = tmp_path / "net.json"
    compiled(device="cuda", using=nbtune.autotune, budget=15, config=path)
    report = compiled(device="cuda", config=path).report
    assert (report.config_match, report.trials) == ("exact", 0)
    assert compiled(batch=3, device="cuda", config=path).report.config_match == "partial"
    path.write_text(path.read_text().replace('"name": "', '"name": "Another '))
    assert compiled(device="cuda", config=path).report.config_match == "other_device"
