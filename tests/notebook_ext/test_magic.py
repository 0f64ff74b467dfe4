import gc
import inspect
import re
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import nbtune
from autotune.report import progress
from notebook_ext.magic_options import options_help, parse_options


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
    assert shown == f"{fast.report!r}\nThe compiled model is net_compiled.\n"
    torch.testing.assert_close(fast(shell.user_ns["x"]), shell.user_ns["y"])
    assert "nbt-card" in shell.display_formatter.format(fast.report)[0]["text/html"]


def test_tuning_writes_a_config_that_needs_no_second_search(shell, run, tmp_path):
    assert run("%%compile --tune 1s --trials 3 --config 'my {x}.json' --name tuned\nnet(input=x)")[0]
    assert (tmp_path / "my {x}.json").is_file()
    assert run("%%compile --config 'my {x}.json'\nnet(input=x)")[0]
    report = shell.user_ns["net_compiled"].report
    assert (report.config_match, report.trials) == ("exact", 0)
    assert "tuned" in shell.user_ns


@pytest.mark.parametrize(("largest", "call"), [("big", "net(x)"), ("'dict(input=big)'", "net(input=x)")])
def test_up_to_is_evaluated_after_the_cell(shell, run, largest, call):
    succeeded, shown = run(f"%%compile --strict --up-to {largest}\nbig = torch.randn(9, 8)\n{call}")
    assert succeeded, shown
    fast, x = shell.user_ns["net_compiled"], torch.randn(7, 8)
    torch.testing.assert_close(fast(x), shell.user_ns["net"](x))
    assert fast.report.calls == {"compiled": 1, "eager": 0}


@pytest.mark.parametrize(
    ("largest", "words"),
    [
        ("9x8", "Give a Python expression"),
        ("absent", "--up-to absent raised NameError"),
        ("None", "is None"),
        ("9,8", "a call like the example"),
        ("x[:2]", "a smaller tensor than the example"),
    ],
)
def test_a_bad_up_to_gets_a_short_error(shell, run, largest, words):
    succeeded, shown = run(f"%%compile --up-to {largest}\nnet(x)")
    assert not succeeded and words in shown and len(shown.splitlines()) <= 2 and "net_compiled" not in shell.user_ns


def test_running_a_cell_again_keeps_compiling_and_frees_the_old_model(shell, run):
    cell = """%%compile --strict --executor interpreter
class Net(nn.Module):
    def forward(self, x):
        return x.relu() + {}
model = Net().eval()
model(x)
"""
    models, tensors = [], []
    for step in range(20):  # Dynamo gives up on a function after eight versions.
        assert run(cell.format(step))[0]
        models += [weakref.ref(shell.user_ns[name]) for name in ("model", "model_compiled")]
        assert shell.user_ns["model_compiled"].report.triton_kernels == 1
        assert [model() for model in models[:-2]] == [None] * 2 * step
        if step in (3, 19):
            tensors.append(sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects()))
    assert shell.user_ns["model_compiled"](shell.user_ns["x"]).min() == 19
    assert tensors[1] <= tensors[0]


@pytest.mark.gpu
def test_a_cell_on_the_gpu_keeps_no_memory_when_run_again(shell, run):
    cell = """%%compile --strict --freeze
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).eval().cuda().half()
model(torch.ones(256, 512, device="cuda", dtype=torch.half));
"""
    allocated = []
    for _ in range(4):
        succeeded, shown = run(cell)
        assert succeeded, shown
        allocated.append(torch.cuda.memory_allocated())
    report = shell.user_ns["model_compiled"].report
    assert report.mode == "gpu" and 0 < report.compiled_bytes < 2 * report.eager_bytes
    assert allocated[3] <= allocated[1]


@pytest.mark.parametrize("phase", ["eager", "capture", "plan", "build", "check", "measure"])
@pytest.mark.parametrize("cell", ["%%compile\nnet(x)", "net_compiled = nbtune.compile(net, x)"])
def test_an_interrupt_in_any_phase_is_one_line(shell, run, cell, phase):
    shell.user_ns["nbtune"] = nbtune
    with progress.listening(lambda event: event.phase == phase and signal.raise_signal(signal.SIGINT)):
        succeeded, shown = run(cell)
    assert not succeeded and "net_compiled" not in shell.user_ns
    assert shown == "KeyboardInterrupt: Stopped before there was a compiled model. Your own is unchanged.\n"
    assert torch.is_grad_enabled() and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupt_of_the_cells_own_code_names_its_line(run):
    shown = run("%%compile\nimport signal\nsignal.raise_signal(signal.SIGINT)\nnet(x)")
    assert shown == (False, "KeyboardInterrupt: Stopped in line 3 of the cell.\n")


def test_an_interrupted_search_still_binds_a_model_even_after_a_double_click(shell, run):
    def double_click(event):
        if event.phase == "model" or event.stopping:
            signal.raise_signal(signal.SIGINT)

    with progress.listening(double_click):
        assert run("%%compile --tune 100s --config net.json\ny = net(x)")[0]
    assert shell.user_ns["net_compiled"].report.interrupted
    torch.testing.assert_close(shell.user_ns["net_compiled"](shell.user_ns["x"]), shell.user_ns["y"])


def test_a_fault_of_ours_is_two_lines(run, monkeypatch):
    monkeypatch.setattr("autotune.report.reporting.add_plan", lambda *_: 1 / 0)
    succeeded, shown = run("%%compile\nnet(x)")
    cause, cure = shown.splitlines()
    assert not succeeded and "ZeroDivisionError" in cause and "nbtune.compile" in cure


def test_an_error_in_the_users_code_shows_their_own_traceback(shell, run):
    succeeded, shown = run("%%compile\ndef f(t):\n    return t.view(5)\nf(x)")
    assert not succeeded
    assert "----> 4 f(x)" in shown and "----> 3     return t.view(5)" in shown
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


def test_the_stated_defaults_are_autotunes():
    help_text = " ".join(options_help().split())
    for name, parameter in inspect.signature(nbtune.autotune).parameters.items():
        if type(parameter.default) is int:
            stated = re.search(rf"--{name.replace('_', '-')} [^(]*\((\d+)s?\)", help_text.partition("options:")[2])
            assert int(stated[1]) == parameter.default


def test_progress_can_show_before_torch_is_imported():
    code = "import sys, notebook_ext.magics as m; m.LiveDisplay('cell').__enter__(); print('torch' in sys.modules)"
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert "Running the cell" in shown and shown.endswith("False\n")


def test_a_wrong_shape_shows_the_users_frames_and_then_why(shell, run):
    run("class Mine(nn.Module):\n    def forward(self, x):\n        return net(x)\nmine = Mine()")
    succeeded, shown = run("%%compile\nmine(x.T)")
    assert not succeeded and "return net(x)" in shown and "site-packages" not in shown
    assert "The model rejects these inputs (float32[8, 4])" in shown and len(shown.splitlines()) < 20
    assert "NameError" in run("%%compile\ndef slip(x): return y\nslip(x)")[1].splitlines()[-1]


@pytest.mark.parametrize("option", ["""'models["a"]'""", 'models["a"]', """"models['a']" #it's"""])
def test_a_model_is_named_with_either_quotes(shell, run, option):
    succeeded, shown = run(f'%%compile --model {option}\nmodels = dict(a=net)\nmodels["a"](x)')
    assert succeeded and "net_compiled" in shell.user_ns, shown


def test_await_is_named(run):
    assert "Line 2 awaits" in run("%%compile\nawait x\nnet(x)")[1]


def test_an_explorer_ends_when_its_cell_is_run_again(shell, run):
    run("%%compile --strict\nnet(x)")
    old = shell.user_ns["net_compiled"]
    explorer = old.report.explore()
    run("%%compile --strict\nnet(x)")
    explorer.fusions.switches["epilogue"].value = False
    explorer.fusions.keep.click()
    assert "compiled again" in explorer.status.value and old.report.disabled == []
