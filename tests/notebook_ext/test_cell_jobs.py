"""`%%compile` on a cell that ends in a job."""

import pytest
import torch
from torch.testing import assert_close

LOOP = """%%compile --strict
for _ in range(3):
    optimizer.zero_grad()
    net(x).square().sum().backward()
    optimizer.step()
"""
STEPS = """%%compile --strict
def step(x):
    optimizer.zero_grad()
    net(x).square().sum().backward()
    optimizer.step()
for _ in range(3):
    step(x)
"""
FUNCTION = """%%compile --strict
def train(epochs):
    for _ in range(epochs):
        optimizer.zero_grad()
        net(x).square().sum().backward()
        optimizer.step()
train(3)
print("done")
"""


@pytest.fixture
def run(shell, capsys):
    def run(cell):
        capsys.readouterr()
        result = shell.run_cell(cell, store_history=True)
        result.raise_error()
        return result.result, capsys.readouterr().out

    run("%load_ext nbtune")
    return run


def test_a_pipelines_call_runs_once_and_binds_the_pipeline(shell, run, without_gradients):
    run("from tests.pipelines.test_jobs import Painter\npipe = Painter()")
    value, shown = run("%%compile --strict --executor interpreter\npipe('a cat')")
    pipe, fast = shell.user_ns["pipe"], shell.user_ns["pipe_compiled"]
    assert pipe.prompts == ["a cat"] and isinstance(fast, type(pipe)) and "pipe.codec.decoder: 1 call" in shown
    assert_close([value, fast("dog")], [pipe("a cat"), pipe("dog")])
    assert fast.report.calls == {"compiled": 8, "eager": 0} and len(fast.report.events) == 2


def test_generate_gets_its_compiled_steps(shell, run):
    run("from tests.pipelines.language_models import decoder, prompts\nlm, prompt = decoder('llama').eval(), prompts()")
    run("%%compile --strict\ntokens = lm.generate(**prompt, max_new_tokens=4)\nprint(tokens.shape)")
    fast, prompt = shell.user_ns["lm_compiled"], shell.user_ns["prompt"]
    assert fast.report.calls == {"compiled": 4, "eager": 0}
    for model in (fast, shell.user_ns["lm"]):
        assert torch.equal(model.generate(**prompt, max_new_tokens=4), shell.user_ns["tokens"])
    assert fast.report.calls == {"compiled": 8, "eager": 0}


@pytest.mark.parametrize(
    ("cell", "name"), [(LOOP, "net"), (STEPS, "step"), (FUNCTION, "net")], ids=["loop", "steps", "function"]
)
def test_a_training_loop_runs_compiled_and_once(shell, run, cell, name):
    start = "net = copy.deepcopy(first).train()\noptimizer = torch.optim.SGD(net.parameters(), 0.01)"
    run(f"import copy\nfirst = net\n{start}\n{cell.partition(chr(10))[2]}\nwanted = net\n{start}")
    _, shown = run(cell)
    assert_close(shell.user_ns["net"].state_dict(), shell.user_ns["wanted"].state_dict())
    assert shell.user_ns[f"{name}_compiled"].report.calls == {"compiled": 3, "eager": 0}
    assert f"{name}: 3 calls" in shown and ".eval()" not in shown


def test_after_an_error_no_job_is_left_running(shell, run):
    run("from tests.pipelines.test_jobs import Painter\npipe = Painter()")
    with pytest.raises(TypeError):
        run("%%compile\npipe(None)")
    assert shell.user_ns["net"]._compiled_call_impl is None


def test_a_later_plain_call_is_the_cells_model(shell, run):
    run("def warm_up():\n    net(x)")
    run("%%compile\nother = nn.Linear(8, 2).eval()\nwarm_up()\nother(x)")
    assert "net_compiled" not in shell.user_ns and not shell.user_ns["other_compiled"].report.modules
