"""A real Ray cluster of two nodes on loopback. Recorded H100 timings stand in for its GPUs."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import optuna
import psutil
import pytest
import torch

import nbtune
from autotune.report import progress
from benchmarks.fleet import example
from benchmarks.loopback import loopback_cluster
from benchmarks.recorded_station import H100, RecordedStation
from tests.autotune.fleet import stations
from tests.autotune.fleet.support import entries
from tests.processes import descendants_running

pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster([1, 1]) as cluster:
        yield cluster


@pytest.fixture
def tune(cluster, monkeypatch, tmp_path):
    stations.journal().write_text("")
    monkeypatch.setattr("autotune.fleet.cluster.STATION", "tests.autotune.fleet.stations:Journaling")

    def tune(station=None, listener=lambda event: None, **options):
        if station:
            monkeypatch.setattr("autotune.fleet.cluster.STATION", station)
        usual = {"budget": None, "trials": 30, "workers": cluster.address, "config": tmp_path / "tuned.json"}
        with progress.listening(listener):
            return nbtune.autotune(*example(), freeze=True, strict=True, **usual | options).report

    yield tune
    assert not descendants_running("autotune.fleet.relay")


def begun():
    return [json.loads(line) for line in stations.journal().read_text().splitlines()]


def assert_nothing_was_lost(report, path):
    runs = Counter(trial for _, trial in begun())
    assert max(runs.values()) == 2, "No trial was in flight."
    assert len(runs) == report.kernel_trials == 24 and not report.failed_trials
    kernels, [graph] = entries(path)[H100["name"]]
    assert sum(len(kernel.tried) for kernel in kernels) == 24
    assert graph.finished and report.fleet[0].tuned_ms
    assert f"A worker with a {H100['name']} died. Its trials were sent out again." in report.notes


def test_each_kind_of_gpu_gets_its_own_entries_and_studies(tune, tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    report = tune("tests.autotune.fleet.stations:TwoKinds", storage=url)
    slowness = {H100["name"]: 1, stations.A100["name"]: 2}
    assert {row.device: (row.workers, row.trials) for row in report.fleet} == dict.fromkeys(slowness, (1, 30))
    assert all(row.tuned_ms < row.untuned_ms for row in report.fleet)
    assert report.trials == 60 and f"1 x {H100['name']}: 30 trials" in str(report)
    stored, recorded = entries(tmp_path / "tuned.json"), RecordedStation()
    assert stored.keys() == slowness.keys()
    for name, (kernels, [graph]) in stored.items():
        assert graph.finished and graph.label == "Sequential 2x32x16x16 float16"
        assert graph.picks and sum(len(kernel.tried) for kernel in kernels) == 24
        for kernel in kernels:
            assert kernel.tuned_with == graph.tuned_with == recorded.describe()["versions"]
            for time_us, candidate in kernel.best:
                expected = recorded.time_us(kernel.signature.partition("-")[0], candidate.variant, candidate.knobs)
                assert time_us == pytest.approx(slowness[name] * expected, rel=1e-3)
    assert all(any(name in study for study in optuna.get_all_study_names(url)) for name in slowness)

    again = tune()
    assert again.trials == 0 and sum("holds a finished search" in note for note in again.notes) == 2


def test_killing_a_worker_loses_nothing(tune, tmp_path):
    assert_nothing_was_lost(tune("tests.autotune.fleet.stations:KilledOnce"), tmp_path / "tuned.json")


def test_a_node_that_dies_loses_nothing(tune, cluster, tmp_path):
    killed = []

    def kill_the_node(event):
        if not killed and len({pid for pid, _ in begun()}) == 2:
            killed.append(cluster.kill_last_node())

    try:
        report = tune("tests.autotune.fleet.stations:StuckOffHead", kill_the_node)
    finally:
        if killed:
            cluster.add_node(1)
    assert_nothing_was_lost(report, tmp_path / "tuned.json")


def test_an_interrupt_keeps_the_best_so_far_and_no_port_is_opened(tune, cluster, tmp_path):
    listening = {}

    def ports(*processes):
        return {each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"}

    def interrupt(event):
        if not listening and event.trials > 12:
            listening.update(ours=ports(psutil.Process()), rays=ports(*psutil.Process(cluster.pid).children(True)))
            os.kill(os.getpid(), signal.SIGINT)

    before = ports(psutil.Process())
    report = tune(listener=interrupt, trials=100_000)
    assert report.interrupted and report.fleet[0].tuned_ms
    kernels, [graph] = entries(tmp_path / "tuned.json")[H100["name"]]
    assert not graph.finished and sum(len(kernel.tried) for kernel in kernels) == report.kernel_trials > 12
    assert listening["ours"] == before and listening["rays"]
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip, _ in listening["rays"])


def test_a_laptop_without_triton_tunes_through_ray_client(cluster, tmp_path):
    stand_in = "import autotune.fleet.cluster as c; c.STATION = 'tests.autotune.fleet.stations:Journaling'"
    program = f"import sys; sys.modules['triton'] = None; {stand_in}; import nbtune.cli; nbtune.cli.main()"
    (tmp_path / "net.py").write_text("from benchmarks.fleet import example")
    arguments = [
        "tune",
        "net.py:example",
        "--ray",
        cluster.client_address,
        "--trials",
        "10",
        "-c",
        "net.json",
        "--json",
    ]
    done = subprocess.run([sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [(row["workers"], row["trials"]) for row in json.loads(done.stdout)["fleet"]] == [(2, 10)]
    assert list(entries(tmp_path / "net.json")) == [H100["name"]]


def test_the_cluster_that_the_user_joined_is_the_usual_one(cluster):
    program = f"""
import ray
from autotune.fleet.address import cluster_address
ray.init({cluster.address!r})
print(cluster_address("ray"))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1] == cluster.address


def test_a_wrong_token_is_named_in_time(tune, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "not-the-token")
    began = time.monotonic()
    with pytest.raises(nbtune.NbtuneError, match=r"(?i)cannot be reached: .*(token|authenticat)"):
        tune()
    assert time.monotonic() - began < 60


def test_nodes_without_a_real_gpu_are_a_plain_error(tune, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with pytest.raises(nbtune.NbtuneError, match=r"Nothing can be tuned.*torch finds no GPU there"):
        tune("autotune.fleet.station:Station", workers="ray")


@pytest.mark.slow
def test_a_head_that_dies_under_ray_client_ends_the_search(tune, tmp_path):
    killed = []

    def kill_the_head(event):
        if not killed and event.trials > 5:
            for process in psutil.Process(doomed.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    killed.append(process.kill())

    with loopback_cluster([1]) as doomed:
        report = tune(listener=kill_the_head, workers=doomed.client_address, trials=100_000)
    kernels, _ = entries(tmp_path / "tuned.json")[H100["name"]]
    assert sum(len(kernel.tried) for kernel in kernels) == report.kernel_trials > 5
    assert any("the connection to the cluster" in note for note in report.notes)


@pytest.mark.gpu
def test_a_driver_that_sees_no_gpu_tunes_for_a_real_one(cluster, tmp_path):
    (tmp_path / "net.py").write_text("from benchmarks.fleet import example")
    command = [sys.executable, "-m", "nbtune", "tune", "net.py:example", "--ray", cluster.address, "--trials", "20"]
    options = {"cwd": tmp_path, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}, "capture_output": True, "text": True}
    done = subprocess.run([*command, "--freeze", "--budget", "2m", "-c", "net.json", "--json"], **options)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["mode"] == "cpu" and report["model_trials"] and report["fleet"][0]["workers"] == 2, report["notes"]
    model, x = example()
    fast = nbtune.compile(model.cuda(), x.cuda(), config=tmp_path / "net.json", freeze=True, strict=True)
    assert fast.report.config_match == "exact" and fast.report.triton_kernels
