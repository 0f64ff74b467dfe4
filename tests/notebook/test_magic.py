import gc
import inspect
import weakref

import pytest
import torch

import nbtune
from notebook_ext.magic_options import parse_options


@pytest.fixture
def run(shell, capsys):
    def run(cell):
        capsys.readouterr()
        result = shell.run_cell(cell, store_history=True)
        return result.success, capsys.readouterr().out

    assert run("%load_ext nbtune")[0]
    return run


def test_the_compiled_model_is_bound_and_the_report_shown_as_text(shell, run):
    succeeded, shown = run("%%compile --strict --executor interpreter\nwith torch.no_grad():\n    y = net(x)")
    assert succeeded, shown
    fast = shell.user_ns["net_compiled"]
    assert fast.report.triton_kernels == 1
    torch.testing.assert_close(fast(shell.user_ns["x"]), shell.user_ns["y"])
    assert shown == f"{fast.report!r}\nThe compiled model is net_compiled.\n"
    assert "nbt-card" in shell.display_formatter.format(fast.report)[0]["text/html"]


def test_tuning_writes_a_config_that_needs_no_second_search(shell, run, tmp_path):
    assert run("%%compile --tune 1s --trials 3 --config 'my {x}.json' --name tuned\nnet(input=x)")[0]
    assert (tmp_path / "my {x}.json").is_file()
    assert run("%%compile --config 'my {x}.json'\nnet(input=x)")[0]
    report = shell.user_ns["net_compiled"].report
    assert (report.config_match, report.trials) == ("exact", 0)
    assert "tuned" in shell.user_ns


def test_running_a_cell_again_keeps_compiling_and_frees_the_old_model(shell, run):
    cell = """%%compile --strict --executor interpreter
class Net(nn.Module):
    def forward(self, x):
        return x.relu() + {}
model = Net().eval()
model(x)
"""
    models = []
    for step in range(10):  # Dynamo gives up on a function after eight versions.
        assert run(cell.format(step))[0]
        models.append(weakref.ref(shell.user_ns["model"]))
        assert shell.user_ns["model_compiled"].report.triton_kernels == 1
    assert shell.user_ns["model_compiled"](shell.user_ns["x"]).min() == 9
    gc.collect()
    assert [model() for model in models[:-1]] == [None] * 9


def test_an_error_in_the_users_code_shows_their_own_traceback(shell, run):
    succeeded, shown = run("%%compile\ndef f(t):\n    return t.view(5)\nf(x)")
    assert not succeeded
    assert "Cell In[3], line 4" in shown and "----> 3     return t.view(5)" in shown
    assert "notebook_ext" not in shown and "run_cell_magic" not in shown and "__nbtune" not in shown


def test_a_syntax_error_names_its_line(run):
    succeeded, shown = run("%%compile\ny = 1\nnet(x")
    assert not succeeded
    assert shown == "UsageError: Line 3 is not valid Python: '(' was never closed. The cell did not run.\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tuen 60s", "unrecognized arguments: --tuen"),
        ("--tune soon", "The budget is 'soon'"),
        ("--trials -1", "trials is -1"),
        ("--disable epilog", "The known fusions are"),
        ("--target sm12", "Unknown target"),
        ("--name 2fast", "Give a variable's name"),
        ("--config 'a.json", "never closed"),
    ],
)
def test_a_bad_option_is_one_line_and_the_cell_does_not_run(shell, run, line, message):
    succeeded, shown = run(f"%%compile {line}\ny = net(x)")
    assert not succeeded
    assert message in shown and len(shown.splitlines()) == 1
    assert "y" not in shell.user_ns


def test_the_options_become_arguments():
    options = parse_options(
        r"--tune --freeze --disable epilogue,pointwise --compile-after 0 --config C:\a#1.json # it's"
    )
    assert options.search == {"budget": "60s"}
    disable = {"epilogue", "pointwise"}
    assert options.shared == {"freeze": True, "disable": disable, "compile_after": 0, "config": r"C:\a#1.json"}
    assert parse_options("").search == {}


def test_the_help_explains_every_option_of_autotune(run):
    _, shown = run("%%compile?")
    assert "usage: %%compile [options]" in shown
    for name in set(inspect.signature(nbtune.autotune).parameters) - {"inputs", "kwargs"}:
        assert f"--{name.replace('_', '-')}" in shown
