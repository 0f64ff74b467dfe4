"""What is saved or exported holds no absolute path, and no source that did not run."""

import html
import importlib.util
import json
import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import nbtune
from autotune.comparing.results import Row, Standings
from autotune.config import ConfigStore
from autotune.report.report import Report
from compiler.engine.settings import Fallback
from compiler.saved.report import LoadReport
from compiler.support.redaction import redacted, without_paths
from tests.autotune.config.samples import graph, graphs_in, save

SOURCE = """import torch
TOKEN = "top-level secret"
class Net(torch.nn.Linear):
    KEY = "class secret"
    def forward(self, x):
        def unused():
            return "inner secret"
        # A remark.
        y = super().forward(x).relu() * len("/home/ann/data/set.csv")
        with torch.profiler.record_function("/home/ann/data/span.txt"):
            return twice(y).cummax(0).indices
    def upload(self):
        return "method secret"
def twice(x): return x * 2
BETWEEN = "neighbouring secret"
def model(x, net=Net(4, 4).eval()): return net(x)
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "Ann's work (2), 12:30" / "hidden project").mkdir(parents=True)
    return folder


@pytest.fixture
def model(folder, monkeypatch):
    (folder / "net.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("net", folder / "net.py")
    monkeypatch.setitem(sys.modules, "net", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module.model


def assert_shareable(text, folder):
    roots = [str(Path(each.__file__).parents[1]) for each in (torch, nbtune)]
    words = [*roots, folder.parents[1].name, "s work", "hidden project", "/home/", "secret", "host_name"]
    assert [word for word in words if word in text] == []


def text_of(path):
    return html.unescape(re.sub(r"</?span[^>]*>", "", path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at /home/ann/net.py:4 in conv", "at net.py:4 in conv"),
        ("/Users/Ann Lee/My Work/net.py:4", "net.py:4"),
        ("/env/lib/site-packages/vision/resnet.py:93", "vision/resnet.py:93"),
        ("/tmp/ipykernel_12/345.py:4", "cell:4"),
        ("/My Drive/ann/net.py:4 and /2024/ann/net.json", "net.py:4 and net.json"),
        (r"C:\Users\Ann Lee\net.py:4 or D:/work/net.json", "net.py:4 or net.json"),
        (r"No such file: 'C:\\Users\\ann\\a.pt'", "No such file: 'a.pt'"),
        (r"on \\server\share\ann\net.py", "on net.py"),
        ("Could not save /data/ann/net.json: Input/output error.", "Could not save net.json: Input/output error."),
        ("['/usr/bin/gcc', '/tmp/a/main.c'] gcc -I/home/ann/include", "['gcc', 'main.c'] gcc -Iinclude"),
        ('File "/home/ann/net.py", line 4', 'File "net.py", line 4'),
        ("sqlite:////home/ann/a.db file:///home/ann/b.txt", "sqlite:///a.db file://b.txt"),
        ("PATH=/home/ann/bin:/opt/ann/tools", "PATH=bin:tools"),
        ("in /home/ann/runs/ and /home/ann", "in runs and ~"),
        *((text, text) for text in ("a / b // c/d/e", "(x)/y/z", "x /2 + y/3", "https://a.org/b/c", "./a/b/c.py")),
    ],
)
def test_a_path_is_cut_to_its_name_and_other_text_stays(text, shown, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    assert without_paths(text) == shown


def test_a_report_as_a_dict_and_as_a_page(model, folder, tmp_path):
    config = folder / "net.json"
    report = nbtune.autotune(model, torch.randn(2, 4), budget=1, config=config, strict=True).report
    report.notes.append(f"Could not save {config}: No space left.")
    report.save(page := tmp_path / "report.html")
    data = report.to_dict()
    for text in (json.dumps(data), text_of(page)):
        assert_shareable(text, folder)
        assert "net.py:11" in text and "Could not save net.json: No space left." in text
    assert data["config"] == "net.json" and any("# net.py:9" in each["source"] for each in data["kernels"])
    assert report.config == str(config) and any(str(folder) in each.where for each in report.fallbacks)


def test_a_path_is_cut_before_a_long_text_is(tmp_path):
    Report("Net", notes=[f"See /home/ann/{'long/' * 200}net.py."]).save(page := tmp_path / "report.html")
    assert "See net.py." in text_of(page)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_profile_as_a_dict_a_page_and_a_trace(model, folder, tmp_path, is_compiled):
    x = torch.randn(2, 4)
    with torch.no_grad():
        profile = nbtune.profile(
            nbtune.compile(model, x, strict=True, executor="interpreter") if is_compiled else model, x
        )
    profile.save(page := tmp_path / "profile.html")
    profile.export_trace(trace := tmp_path / "trace.json")
    for text in (json.dumps(profile.to_dict()), text_of(page), trace.read_text()):
        assert_shareable(text, folder)
        assert "net.py" in text and "set.csv" in text
    assert "class Net(" in text_of(page) and b"secret" not in pickle.dumps(profile)
    kept = (profile.eager or profile).sources[str(folder / "net.py")]
    assert [number for number, line in enumerate(kept, 1) if line] == [3, 5, 6, 8, 9, 10, 11, 14, 16]


@pytest.mark.parametrize("magic", ["", "%config Completer.greedy = False\n"])
def test_a_profile_holds_only_what_ran_of_a_cell(shell, tmp_path, magic):
    setup = "%load_ext nbtune\nrow = torch.ones(4)"
    for cell in (magic + SOURCE, setup, "%%profile\nPASSWORD = 'cell secret'\nnet = Net(4, 4)\nnet(row)"):
        (outcome := shell.run_cell(cell, store_history=True)).raise_error()
    outcome.result.save(page := tmp_path / "profile.html")
    assert "twice(y).cummax(0)" in text_of(page) and "secret" not in text_of(page)


def test_a_comparison_a_load_report_and_a_config(tmp_path):
    text = "see /home/ann/net.py:4"
    standings = Standings(text, "CPU", [Row(text, "failed", text, notes=(text,))], [text])
    loaded = LoadReport(text, "CPU", 0, 0, "none", True, 0, [Fallback("failed", "op", text, text)], [text])
    for data, count in ((standings.to_dict(), 5), (loaded.to_dict(), 4)):
        assert json.dumps(data).count("see net.py:4") == count
    assert standings.notes == [text] and redacted(standings).rows[0].reason == "see net.py:4"
    config = save(tmp_path / "net.json", replace(graph(), label=text))
    assert [entry.label for entry in graphs_in(config)] == ["see net.py:4"]


def test_a_tuned_config_names_no_file(model, folder):
    nbtune.autotune(model, torch.randn(2, 4), budget=1, config=folder / "net.json", strict=True)
    assert ConfigStore.open(folder / "net.json").config.sections
    assert_shareable(text := (folder / "net.json").read_text(), folder)
    assert "/" not in text and "net.py" not in text
