"""A candidate's fault costs its own trial, in real worker processes."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from autotune.workers import serve
from autotune.workers.local import LocalWorker
from autotune.workers.timer import KernelTimer
from compiler.kernels.candidate import Candidate

TIMER = "tests.autotune.search.faulty_timer:FaultyTimer"
ROOT = Path(__file__).parents[3]


def run(worker, variant, **spec):
    return worker.submit(SimpleNamespace(to_json=lambda: spec), Candidate(variant)).result(timeout=150)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture(scope="module")
def worker():
    worker = LocalWorker(TIMER, trial_seconds=2)
    yield worker
    worker.close()


@pytest.mark.parametrize(
    ("variant", "reason", "replaced"),
    [
        ("wrong", "its error is", False),
        ("memory", "MemoryError", False),
        ("hang", "it hung", True),
        ("segfault", "Segmentation fault", True),
        ("exit", "exit status 3): last words", True),
        ("poison", "illegal memory access", True),
    ],
)
def test_a_fault_costs_one_trial(worker, variant, reason, replaced):
    before = int(run(worker, "fine").time_us)
    outcome = run(worker, variant)
    assert outcome.time_us is None and not outcome.untestable
    assert reason in outcome.reason
    assert (run(worker, "fine").time_us != before) == replaced
    assert is_gone(before) == replaced


def test_test_data_that_does_not_fit_is_not_the_candidates_fault(worker):
    outcome = run(worker, "fine", too_big=True)
    assert outcome.untestable and "no room" in outcome.reason
    assert run(worker, "fine").time_us


def test_an_interrupt_of_the_users_process_group_misses_the_worker(worker):
    pid = int(run(worker, "fine").time_us)
    assert os.getpgid(pid) == pid != os.getpgid(0)


def test_closing_does_not_wait_for_a_hung_trial(tmp_path):
    worker, marker = LocalWorker(TIMER, trial_seconds=600), tmp_path / "hanging"
    pid = int(run(worker, "fine").time_us)
    worker.submit(SimpleNamespace(to_json=lambda: {"marker": str(marker)}), Candidate("hang"))
    assert eventually(marker.exists)
    began = time.monotonic()
    worker.close()
    assert time.monotonic() - began < 5
    assert not psutil.pid_exists(pid)


def test_a_worker_that_cannot_start_says_why_and_is_not_retried():
    worker = LocalWorker("no_such_module:Timer")
    outcomes = [run(worker, "fine"), run(worker, "fine")]
    worker.close()
    assert all(outcome.untestable and "no_such_module" in outcome.reason for outcome in outcomes)


def test_a_script_without_a_main_guard_runs_once_and_takes_its_worker_along_when_killed(tmp_path):
    (tmp_path / "compiler.py").write_text("raise SystemExit('the user\\'s own compiler.py was imported')")
    script = tmp_path / "scripts" / "tune.py"
    script.parent.mkdir()
    script.write_text(
        textwrap.dedent(f"""
            import sys, types
            open("runs", "a").write("x")
            sys.path.insert(0, {str(ROOT)!r})
            from autotune.workers.local import LocalWorker
            from compiler.kernels.candidate import Candidate
            sys.path.insert(0, "")
            worker = LocalWorker({TIMER!r}, trial_seconds=600)
            spec = types.SimpleNamespace(to_json=lambda: {{"marker": "hanging"}})
            print(int(worker.submit(spec, Candidate("fine")).result().time_us), flush=True)
            worker.submit(spec, Candidate("hang")).result()
        """)
    )
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            pid = int(process.stdout.readline())
            assert eventually((tmp_path / "hanging").exists)
        finally:
            process.send_signal(signal.SIGKILL)
    assert eventually(lambda: is_gone(pid), 10)
    assert (tmp_path / "runs").read_text() == "x"


def test_a_notebook_outlives_its_workers_crash(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cell = f"""
        import sys, types
        sys.path.insert(0, {str(ROOT)!r})
        from autotune.workers.local import LocalWorker
        from compiler.kernels.candidate import Candidate
        worker, spec = LocalWorker({TIMER!r}), types.SimpleNamespace(to_json=dict)
        fine, crash = (worker.submit(spec, Candidate(variant)).result() for variant in ("fine", "segfault"))
        worker.close()
        print(bool(fine.time_us), crash.reason)
    """
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(textwrap.dedent(cell))])
    nbclient.NotebookClient(notebook, timeout=150, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert notebook.cells[0].outputs[-1].text.startswith("True it crashed (Segmentation fault)")


def test_a_gpu_in_exclusive_mode_is_named_as_the_cause(monkeypatch):
    def refuse(device):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr("torch.cuda.set_device", refuse)
    answer = serve._call(KernelTimer(), "prepare", {"spec": {}, "device": "cuda"})
    assert answer["healthy"] and "admits only one process" in answer["error"] and answer["error"].endswith("DEFAULT")
