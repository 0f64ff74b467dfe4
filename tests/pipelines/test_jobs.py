"""Objects that hold modules, and a module's other methods: their Python runs as it is, and the modules are found."""

import copy
import gc
import importlib
import json
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from autotune.search import tuner
from compiler.engine.program import Program
from tests.models.support import executor_for

pytestmark = pytest.mark.usefixtures("without_gradients")


def block(width=8):
    return nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 8)).eval()


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = block(), block()

    def decode(self, z):
        return self.decoder(z)

    def halve_weights(self):
        self.decoder[0].weight.data /= 2


class Painter:
    def __init__(self, device="cpu"):
        self.stages, self.codec = {"denoiser": block(16).to(device)}, Codec().eval().to(device)
        self.prompts, self.device = [], device

    def __call__(self, prompt, steps=3):
        self.prompts.append(prompt)
        x = torch.full((2, 8), len(prompt) / 4, device=self.device) + torch.arange(8, device=self.device)
        for _ in range(steps):
            x = self.stages["denoiser"](x)
        return self.codec.decode(x)

    def frames(self, x):
        while True:
            yield self.codec.decoder(x)

    def halve_weights(self):
        self.codec.decoder[0].weight.data /= 2


def test_the_result_is_still_that_object_and_the_original_stays_eager(device, freeze, launches):
    painter = Painter(device)
    fast = nbtune.compile(painter, executor=executor_for(device), strict=True, freeze=freeze)
    assert isinstance(fast, Painter) and fast.codec is painter.codec and fast.report.mode == "pending"
    first = fast("a cat")
    launches.clear()
    assert_close([first, fast("dog")], [painter("a cat"), painter("dog")])
    assert len(launches) == 4 and all(launches) and painter.prompts == ["a cat", "dog", "a cat", "dog"]
    report = fast.report
    assert [(each.name, each.calls) for each in report.modules] == [("stages['denoiser']", 3), ("codec.decoder", 1)]
    assert report.calls == {"compiled": 8, "eager": 0} and report.triton_kernels and not report.fallbacks
    assert json.loads(json.dumps(report.to_dict()))["modules"][1]["name"] == "codec.decoder"


def test_the_report_has_each_modules_times_and_the_time_outside():
    fast = nbtune.compile(Painter(), strict=True)
    fast("a cat")
    report, own = fast.report, fast.report.of("stages['denoiser']")
    assert report.modules[0].eager_ms == 3 * own.eager_ms and report.modules[0].compiled_ms == 3 * own.compiled_ms
    assert 0 < report.outside_ms < 100 < 1e3 * report.compile_seconds
    assert report.eager_ms == pytest.approx(report.outside_ms + sum(each.eager_ms for each in report.modules))
    for shown in (str(report), report._repr_html_()):
        assert "codec.decoder" in shown and "utside them" in shown
    with pytest.raises(nbtune.NbtuneError, match=r"It has: stages\['denoiser'\], codec\.decoder"):
        report.of("unet")


def test_one_search_serves_all_modules_by_how_often_they_run(tmp_path, monkeypatch):
    searches, run = [], tuner.Tuner.run
    monkeypatch.setattr(
        tuner.Tuner, "run", lambda self, programs, **more: searches.append(programs) or run(self, programs, **more)
    )
    painter, config = Painter(), tmp_path / "job.json"
    fast = nbtune.autotune(painter, budget=None, trials=4, config=config, strict=True)
    assert_close([fast("a cat"), fast("dog")], [painter("a cat"), painter("dog")])
    [programs] = searches
    assert sorted(map(programs.count, set(programs))) == [1, 3] and 0 < fast.report.trials <= 4
    again = nbtune.compile(painter, config=config)
    again("a cat")
    assert again.report.config_match == "exact"


def test_a_modules_other_methods_are_a_job(launches):
    codec, z = Codec().eval(), torch.randn(2, 8)
    fast = nbtune.compile(codec, executor="interpreter", strict=True)
    assert_close(fast.decode(z), codec.decode(z))
    assert [each.name for each in fast.report.modules] == ["decoder"] and launches[-1]
    twin = copy.deepcopy(fast)
    assert_close(twin.decode(z), codec.decode(z))
    assert twin.report.calls == fast.report.calls == {"compiled": 1, "eager": 0}


def test_a_frozen_job_takes_in_edits_and_folds_only_after_those(monkeypatch):
    folds, refresh = [], Program.refresh
    monkeypatch.setattr(Program, "refresh", lambda *args: folds.append(1) or refresh(*args))
    for original, call in ((Painter(), lambda it: it("a cat")), (Codec().eval(), lambda it: it.decode(torch.eye(8)))):
        fast = nbtune.compile(original, freeze=True, strict=True)
        call(fast), call(fast), folds.clear(), call(fast)
        assert not folds or isinstance(original, Painter)
        fast.halve_weights()
        assert_close(call(fast), call(original))
        assert folds


LIBRARY = """
class Pipeline:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x.to(next(self.net.parameters()).dtype))
"""


class Describer:
    def __init__(self, net):
        self.net, net.dtype = net, torch.float32

    def __call__(self, x):
        return x if self.net.training else self.net(x.to(self.net.dtype))


def test_a_frozen_job_does_not_fold_again_for_a_library_in_any_folder_or_for_a_dtype(monkeypatch, tmp_path):
    for name, text in {
        "vendored/__init__.py": LIBRARY,
        "vendored-1.dist-info/RECORD": "vendored/__init__.py,,",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    folds, refresh, x = [], Program.refresh, torch.randn(2, 8)
    monkeypatch.setattr(Program, "refresh", lambda *args: folds.append(1) or refresh(*args))
    for kind in (importlib.import_module("vendored").Pipeline, Describer):
        fast = nbtune.compile(original := kind(block()), freeze=True, strict=True)
        fast(x), fast(x), folds.clear()
        assert_close(fast(x), original(x))
        assert not folds and fast.report.calls == {"compiled": 3, "eager": 0}


def test_an_example_is_run_only_if_that_changes_nothing():
    class Pure:
        net = None

        def __call__(self, x):
            return self.net(x).sum()

    pure, painter = Pure(), Painter()
    pure.net = block()
    assert nbtune.compile(pure, torch.randn(2, 8), strict=True).report.mode == "cpu"
    report = nbtune.compile(painter, "a cat").report
    assert report.mode == "pending" and not painter.prompts and "during its first call" in report.notes[0]


def test_where_a_module_cannot_be_compiled_its_children_are():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = block()

        def forward(self, text):
            return self.net(torch.randn(2, 8, generator=torch.Generator().manual_seed(len(text))))

    class Shelf:
        def __init__(self):
            self.reader, self.hooked = Reader().eval(), nn.Sequential(block())

        def read(self, text):
            return self.hooked(self.reader(text))

    shelf, seen = Shelf(), []
    shelf.hooked.register_forward_hook(lambda module, *_: seen.append(module))
    fast = nbtune.compile(shelf, strict=True)
    assert_close(fast.read("a"), shelf.read("a"))
    assert [each.name for each in fast.report.modules] == ["reader.net", "hooked.0"] and seen == [shelf.hooked] * 2
    assert any("has hooks" in note for note in fast.report.notes)


def test_only_the_jobs_own_calls_are_compiled():
    painter, x = Painter(), torch.randn(2, 8)
    fast = nbtune.compile(painter, strict=True)
    frames = fast.frames(x)
    assert_close(next(frames), painter.codec.decoder(x))

    def elsewhere(module, *_):
        thread = threading.Thread(target=painter.codec.encoder, args=(x,))
        thread.start(), thread.join()

    painter.stages["denoiser"][1].register_forward_hook(elsewhere)
    painter.stages["denoiser"].register_forward_hook(elsewhere)
    fast("a cat", steps=1)
    assert "codec.encoder" not in [each.name for each in fast.report.modules]
    assert fast.report.of("codec.decoder").calls == {"compiled": 2, "eager": 0}


def test_copies_are_plain_and_a_replaced_module_is_freed():
    fast = nbtune.compile(painter := Painter(), strict=True)
    wanted = fast("a cat")
    for plain in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert type(plain) is Painter and b"compiler" not in pickle.dumps(plain)
        assert_close(plain("a cat"), wanted)
    old, fast.stages["denoiser"] = weakref.ref(painter.stages["denoiser"][0].weight), block()
    gc.collect()
    assert old() is None
    assert_close(fast("dog"), painter("dog"))
    assert fast.report.calls == {"compiled": 8, "eager": 0}


def test_compile_is_a_decorator_with_options():
    @nbtune.compile(freeze=True, strict=True, executor="interpreter")
    def gate(x):
        return x * x.sigmoid()

    assert_close(gate(x := torch.randn(8)), nn.functional.silu(x))
    assert gate.report.frozen and gate.report.triton_kernels == 1
