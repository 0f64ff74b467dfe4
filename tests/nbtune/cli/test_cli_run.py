import subprocess
import sys
from pathlib import Path

import pytest

from autotune.config.reader import read_config

SCRIPT = """\
import sys, threading, torch
from helper import WIDTH

def main():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(WIDTH, 2), torch.nn.Tanh()).eval()
    with torch.no_grad():
        print(__name__, sys.argv, round(float(net(torch.randn(3, WIDTH)).sum()), 3))
    thread = threading.Thread(target=net, args=(torch.randn(3, WIDTH),))
    thread.start(), thread.join()

main()
"""


@pytest.fixture
def script(tmp_path, request):
    (tmp_path / "my project").mkdir()
    (tmp_path / "my project/helper.py").write_text("WIDTH = 8\n")
    request.addfinalizer(lambda: sys.modules.pop("helper", None))

    def script(end="", text=SCRIPT):
        (tmp_path / "my project/job.py").write_text(text + end, encoding="utf-8-sig", newline="\r\n")
        return "my project/job.py"

    return script


def test_the_script_gets_its_arguments_and_keeps_its_output(run, script):
    arguments = [script(), "--config", "theirs", "-h", "a b"]
    plain = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    status, out, err = run("run", "--strict", *arguments)
    assert not status and out == plain.stdout
    assert err.startswith("job.py on CPU") and "net: 1 call" in err and "2 compiled, 0 eager" in err


def test_precision_narrows_the_scripts_layers(run, script):
    path = script(text=SCRIPT.replace("WIDTH, 2)", "WIDTH * 16, 64)").replace("3, WIDTH", "3, WIDTH * 16"))
    status, _, err = run("run", "--strict", "--freeze", "--precision", "int8", "--max-error", "0.1", path)
    assert not status and "2 compiled, 0 eager" in err and "1 layer in int8 weights" in err and "of 0.1 allowed" in err


@pytest.mark.parametrize(("end", "wanted"), [("sys.exit(3)", 3), ("sys.exit('no data')", "no data"), ("1 / 0", 1)])
def test_its_exit_status_is_passed_on(run, script, end, wanted):
    status, _, err = run("run", script(end))
    assert status == wanted and "2 compiled, 0 eager" in err
    assert ("ZeroDivisionError" in err) == (wanted == 1) and "runpy" not in err


def test_a_search_is_saved_for_the_next_run(run, script):
    status, _, err = run("run", "--tune", "1s", "--config", "job.json", script("sys.exit(0)"))
    assert not status and "Search" in err and read_config(Path("job.json")).sections
    assert "(match: exact)" in run("run", "--config", "job.json", script()).err


def test_mistakes_are_named_before_the_script_starts(run, script):
    for arguments, words in (
        (["absent.py"], "no file absent.py"),
        (["--tune", script()], "SCRIPT.py"),
        (["-c", "x.json", script()], "x.json"),
    ):
        status, out, err = run("run", *arguments)
        assert status == 2 and not out and words in err
    assert "called no module" in run("run", script(text="print(1)")).err
