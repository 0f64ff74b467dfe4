import ast

import pytest
import torch

pytest.importorskip("IPython")

from IPython.utils.capture import capture_output

from autotune.profiling.subject import Subject
from notebook_ext.profiling.lone_call import lone_call
from tests.autotune.profiling.samples import assert_sums, row_of

DEFINITION = """%%profile

class Model(nn.Module):
    def forward(self, x):
        calls.append(1)
        return (x @ x.T).relu()

model = Model().eval()
print("built")
with torch.autocast("cpu", torch.bfloat16):
    y = model(x)
"""


@pytest.fixture
def run(shell):
    shell.run_cell("%load_ext nbtune\ncalls = []", store_history=True).raise_error()

    def run(cell):
        with capture_output() as output:
            result = shell.run_cell(cell, store_history=True)
        return result.result or result.error_in_exec, output.stdout

    return run


def test_a_cell_that_builds_a_model_profiles_its_call_and_has_its_effects_once(shell, run):
    profile, printed = run(DEFINITION)
    assert_sums(profile)
    assert (row_of(profile, "x @ x.T").line, row_of(profile, "y = model(x)").line) == (6, 11)
    assert profile.peaks.dtype == "bfloat16" and not profile.notes
    assert shell.user_ns["calls"] == [1] and printed.count("built") == 1
    assert shell.user_ns["y"].dtype == torch.bfloat16
    assert not any("nbtune" in name for name in shell.user_ns)

    later, _ = run("result = %profile model(x)\nresult")
    assert row_of(later, "x @ x.T").line == 6 and shell.user_ns["calls"] == [1, 1]
    assert "cell:6  return (x @ x.T).relu()" in repr(later)
    assert ("Cell In[3]" if hasattr(shell.compile, "format_code_name") else ">cell<") in later._repr_html_()


def test_any_other_cell_is_profiled_whole_in_its_one_run(shell, run, device):
    run(f"net, x = net.to('{device}'), x.to('{device}')")
    profile, _ = run("%%profile\nimport time\nopen('log', 'a').write('x')\ntime.sleep(0.2)\nh = net(x)\nnet(h)")
    assert_sums(profile)
    assert row_of(profile, "sleep").line == 4 and row_of(profile, "sleep").ms > 150
    assert row_of(profile, "h = net(x)").flops == row_of(profile, "net(h)").flops == 2 * 4 * 8 * 8
    assert [row.module for row in profile.modules] == ["", "net", "net.0", "net.1"]
    assert "ran once" in profile.notes[0] and run("open('log').read()")[0] == "x"


@pytest.mark.parametrize(
    "line", ["%profile calls.append(x)", "%profile --once note(x)", "%profile note()", "%profile for _ in [x]: note(_)"]
)
def test_what_is_no_models_call_is_not_repeated(run, line):
    run("import itertools\ncount = itertools.count()\ndef note(*x): calls.append(next(count))")
    profile, _ = run(line)
    assert "ran once" in profile.notes[0]
    assert run("len(calls), next(count) <= 1")[0] == (1, True)


@pytest.mark.parametrize(
    "code, found",
    [
        ("net(x.float())", True),
        ("y = net[0](**{'input': x})", True),
        ("net.forward(x)", True),
        ("def f(x): return net(x)\nf(x)", True),
        ("def make(): return net\nm = make()\nm.eval()\nx = torch.ones(8)\nm(x)", True),
        ("net(net(x))", False),
        ("net(x).sum()", False),
        ("net.float()", False),
        ("h = x @ x.T\nnet(x)", False),
        ("h = x + 1\nh.sum()", False),
        ("h = net(x)\nhead = nn.ReLU()\nhead(h)", False),
        ("def f(x): return x\nh = f(x)\nf(h)", False),
    ],
)
def test_which_code_is_one_models_call(shell, code, found):
    assert (lone_call(ast.parse(code), shell.user_ns) is not None) == found


@pytest.mark.parametrize("cell", ["%profile net(x.T)", "%%profile\ny = x.T\nnet(y)"])
def test_the_users_error_has_their_own_traceback(run, cell):
    error, printed = run(cell)
    assert isinstance(error, RuntimeError) and "shapes cannot be multiplied" in printed and "--> " in printed
    assert "notebook_ext" not in printed and "autotune" not in printed
    assert run("%profile net(x)")[0].launches == 2


@pytest.mark.parametrize(
    "cell, words",
    [
        ("%profile", "nothing to profile"),
        ("%profile --twice net(x)", "Unknown option '--twice'"),
        ("%%profile\nx = 1\nnet(x", "Line 3 is not valid Python"),
        ("%profile net(x) --twice", "Unknown option '--twice'"),
        ("%profile # net(x)", "nothing to profile"),
        ("%%profile\nawait x\nnet(x)", "Line 2 awaits"),
    ],
)
def test_our_errors_are_short(run, cell, words):
    _, printed = run(cell)
    assert words in printed and len(printed.strip().splitlines()) <= 5


def test_the_lines_before_a_repeated_call_are_not_passed_off_as_free(run):
    profile, _ = run("%%profile\nimport time\nm = nn.ReLU()\ntime.sleep(0.2)\nm(x)")
    assert profile.setup_ms > 190 > profile.ms
    for shown in (repr(profile), profile._repr_html_()):
        assert "before the call ran once" in shown and "sleep" not in shown


def test_repeats_show_nothing(shell, run, caplog):
    run(
        "import logging, sys, tqdm\nfrom IPython.display import display\n"
        "def noisy(x):\n    display({'text/html': 'shown'}, raw=True)\n"
        "    logging.getLogger('mine').warning('logged')\n"
        "    for _ in tqdm.tqdm([1], desc='bar'): x = x + 1\n    return x"
    )
    with capture_output() as output, Subject(torch.relu, (torch.ones(2),), {}).repeating():
        shell.user_ns["noisy"](torch.ones(2))
    assert (output.outputs, output.stderr, caplog.records) == ([], "", [])
    with capture_output() as output:
        shell.run_cell("_ = %profile noisy(x)").raise_error()
    assert (len(output.outputs), output.stderr.count("100%"), len(caplog.records)) == (1, 1, 1)


@pytest.mark.parametrize(
    "cell", ["%profile net(x) --once", "%profile --once net(x)  # it's --so", "%%profile --once #it's\nnet(x)"]
)
def test_an_option_may_follow_the_call_and_a_comment_the_option(run, cell):
    assert "ran once" in run(cell)[0].notes[0]
