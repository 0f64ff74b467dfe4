import inspect
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import autotune.api
from autotune.config.reader import read_config
from autotune.report.report import Report

DOCS = (Path(__file__).parents[3] / "docs" / "command-line.md").read_text()
NET = re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1]


@pytest.fixture(autouse=True)
def forget_examples():
    yield
    for name in ("net", "net_helper", "nbtune_example"):
        sys.modules.pop(name, None)


@pytest.fixture
def calls(monkeypatch):
    """Records what reaches autotune, for the tests that are about the command alone."""
    signature, seen = inspect.signature(autotune.api.autotune), SimpleNamespace(report=Report("Net"), names=None)

    def record(*args, **kwargs):
        seen.arguments, seen.names = signature.bind(*args, **kwargs).arguments, set(signature.parameters)
        return seen

    monkeypatch.setattr(autotune.api, "autotune", record)
    return seen


def test_the_documented_example_tunes_and_a_second_run_matches(run):
    Path("net.py").write_text(NET + "print('loading')\n")
    status, out, err = run("tune", "net.py:make", "--trials", "3", "--config", "net.json", "--strict", "--json")
    assert status == 0, err
    assert 0 < json.loads(out)["trials"] <= 3
    assert any(section.graphs.raw for section in read_config(Path("net.json")).sections.values())
    status, out, err = run("tune", "net.py:make", "--trials", "0", "--config", "net.json", "--strict")
    assert status == 0, err
    assert "(match: exact)" in out


def test_up_to_gives_a_range_of_sizes(run):
    Path("net.py").write_text(NET)
    status, out, err = run("tune", "net.py:make", "--up-to", "largest", "--trials", "0", "--strict", "--json")
    assert status == 0, err
    assert "up to 4x3x32x32 float32" in [plan["inputs"] for plan in json.loads(out)["plans"]]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("4x3x32x32", "Name a function in net.py"),
        ("other.py:largest", "Name a function in net.py"),
        ("larges", "net.py has no function larges. It has: make, largest"),
        ("nothing", "nothing() returned None"),
        ("broken", "ZeroDivisionError"),
        ("make", "up_to must be a call like the example"),
    ],
)
def test_a_bad_up_to_gets_a_short_error(run, given, words):
    Path("net.py").write_text(NET + "def nothing(): pass\ndef broken(): 1 / 0\n")
    Path("other.py").touch()
    status, _, err = run("tune", "net.py:make", "--up-to", given)
    assert status == 2 and words in err and "Traceback" not in err


def test_every_option_of_autotune_can_be_given(run, calls):
    Path("net.py").write_text("def make(): return 'model', (1, 2), {'mask': 3}\ndef big(): return 4, 5")
    options = "--budget 2m --trials 7 -c net.json --freeze --strict --executor interpreter --target sm80"
    more = "--disable epilogue,attention --disable pointwise --compile-after 0 --max-plans 3"
    more += " --ray auto --storage sqlite:///studies.db --up-to net.py:big"
    assert run("tune", "net.py:make", *options.split(), *more.split()).status == 0
    assert calls.arguments == {
        "model": "model",
        "inputs": (1, 2),
        "kwargs": {"mask": 3},
        "budget": "2m",
        "trials": 7,
        "config": Path("net.json").absolute(),
        "freeze": True,
        "strict": True,
        "executor": "interpreter",
        "target": "sm80",
        "disable": {"epilogue", "attention", "pointwise"},
        "compile_after": 0,
        "max_plans": 3,
        "up_to": (4, 5),
        "precision": None,
        "max_error": None,
        "workers": "auto",
        "storage": calls.arguments["storage"],
    }
    assert set(calls.arguments) == calls.names
    assert calls.arguments["storage"].url == "sqlite:///studies.db"
    assert run("tune", "net.py:make", "--freeze", "--precision", "int8", "--max-error", "0.1").status == 0
    assert (calls.arguments["precision"], calls.arguments["max_error"]) == ("int8", 0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--precision int8", "freeze"),
        ("--freeze --precision int3", "int4"),
        ("--freeze --precision int8 --ray auto", "own GPU"),
    ],
)
def test_a_bad_precision_is_refused_before_the_model_is_loaded(run, options, words):
    Path("net.py").write_text("def make(): 1 / 0")
    status, _, err = run("tune", "net.py:make", *options.split())
    assert status == 2 and words in err and "ZeroDivisionError" not in err


@pytest.mark.parametrize("name", ["net.py", "my net-2.py", "json.py"])
def test_the_file_is_imported_beside_its_neighbours(run, calls, name):
    Path("models").mkdir()
    Path("models/net_helper.py").write_text("MODEL = 'model'")
    source = """
from __future__ import annotations
import argparse, dataclasses, net_helper
argparse.ArgumentParser().parse_args()
@dataclasses.dataclass
class Size: width: int = 3
def make(): return net_helper.MODEL, Size().width
if __name__ == "__main__": raise SystemExit(9)
"""
    Path("models", name).write_text(source, encoding="utf-8-sig")
    assert run("tune", f"models/{name}:make").status == 0
    assert (calls.arguments["model"], calls.arguments["inputs"]) == ("model", 3)
    assert sys.modules["json"] is json


@pytest.mark.parametrize(("field", "value", "status"), [("save_error", "full", 2), ("interrupted", True, 130)])
def test_an_unsaved_or_interrupted_search_still_reports(run, calls, field, value, status):
    Path("net.py").write_text("def make(): return 1, 2")
    setattr(calls.report, field, value)
    assert run("tune", "net.py:make")[:2] == (status, f"{calls.report}\n")


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("", "net.py", "Give FILE.py:FUNCTION"),
        ("", "absent.py:make", "absent.py does not exist"),
        ("def build(): pass", "net.py:make", "no function make. It has: build."),
        ("def make(:", "net.py:make", "SyntaxError"),
        ("\nimport absent_package", "net.py:make", "net.py, line 2: ModuleNotFoundError"),
        ("def make():\n  1 / 0", "net.py:make", "net.py, line 2: ZeroDivisionError"),
        ("raise SystemExit(0)", "net.py:make", "line 1 exits"),
        ("def make(size): pass", "net.py:make", "missing 1 required"),
        ("def make(): return 1", "net.py:make", "returned int. Return (model, inputs)"),
        ("def make(): return 1, 2, 3", "net.py:make", "returned 3 values"),
        ("def make(): return 'text', 2", "net.py:make", "str"),
        ("1 / 0", "net.py:make --budget soon", "The budget is 'soon'"),
        ("1 / 0", "net.py:make --trials -1", "trials is -1"),
        ("1 / 0", "net.py:make --disable [red]", "Cannot disable '[red]'"),
        ("1 / 0", "net.py:make --config net.py", "net.py, line 1: not a tuned config"),
    ],
)
def test_a_mistake_is_one_line(run, source, arguments, message):
    Path("net.py").write_text(source)
    status, out, err = run("tune", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
