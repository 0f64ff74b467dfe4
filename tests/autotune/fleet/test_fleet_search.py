"""The driver's side of a fleet's search, with a station in this process."""

import json
import threading

import pytest
import torch

import nbtune
from benchmarks.fleet import example
from benchmarks.recorded_station import H100, RecordedStation
from compiler.frontend import controller_of
from tests.autotune.fleet.support import NearCluster, entries


def tune(path, model=None, **options):
    model = model or example()
    return nbtune.autotune(*model, **{"budget": None, "trials": 30, "config": path, "strict": True, **options})


class SecretNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.secret_layer = torch.nn.Linear(32, 32)
        torch.nn.init.constant_(self.secret_layer.weight, 0.734375)

    def forward(self, secret_input):
        return (self.secret_layer(secret_input) * torch.tensor([0.828125] * 32)).relu()


def test_no_weight_name_or_source_line_travels(monkeypatch, tmp_path, freeze):
    cluster = NearCluster(RecordedStation()).install(monkeypatch)
    model, x = SecretNet().eval(), torch.randn(16, 32)
    fast = tune(tmp_path / "tuned.json", (model, x), freeze=freeze, trials=10)
    sent = " ".join(cluster.requests)
    assert '"plan"' in sent and '"knobs"' in sent
    assert not [word for word in ("ecret", "test_fleet", "734375", "828125") if word in sent]
    torch.testing.assert_close(fast(x), model(x))
    assert fast.report.mode == "cpu" and controller_of(fast).programs


def test_whole_plans_race_side_by_side_and_their_gains_add_up(monkeypatch, tmp_path):
    class Station(RecordedStation):
        """Each option that is off gains a tenth, and so does each round's loser."""

        most, racing, lock = 0, 0, threading.Lock()

        def race(self, **arguments):
            with self.lock:
                self.racing += 1
                self.most = max(self.most, self.racing if len({e["name"] for e in arguments["entrants"]}) > 1 else 0)
            threading.Event().wait(0.2)
            with self.lock:
                self.racing -= 1
            return super().race(**arguments)

        def _run(self, entrant, rounds):
            time = 0.9 ** len({"dependent_launch", "channels_last"}.intersection(entrant["disabled"]))
            time *= 2 ** len(set(entrant["disabled"]) - {"dependent_launch", "channels_last"})
            return super()._run(entrant, rounds) | {"samples": [time * (1 + 1e-4 * each) for each in range(rounds)]}

    cluster = NearCluster(Station(), gpus=8).install(monkeypatch)
    [row] = tune(tmp_path / "tuned.json", trials=100).report.fleet
    [graph] = entries(tmp_path / "tuned.json")[H100["name"]][1]
    assert cluster.station.most > 2
    assert graph.disabled == {"dependent_launch", "channels_last"}
    assert row.tuned_ms / row.untuned_ms == pytest.approx(0.81, rel=0.01)


def test_kernels_are_tuned_even_if_no_whole_plan_runs(monkeypatch, tmp_path):
    station = RecordedStation()
    station.race = lambda **_: {"error": "OutOfMemoryError: CUDA out of memory"}
    NearCluster(station).install(monkeypatch)
    report = tune(tmp_path / "tuned.json").report
    kernels, graphs = entries(tmp_path / "tuned.json")[H100["name"]]
    assert sum(len(kernel.tried) for kernel in kernels) == report.kernel_trials == 30 and not graphs
    assert any("Only single kernels were tuned" in note and "out of memory" in note for note in report.notes)


def test_a_cluster_that_is_lost_leaves_what_it_found(monkeypatch, tmp_path):
    cluster = NearCluster(RecordedStation()).install(monkeypatch)
    call = cluster.call

    def failing(device, method, **arguments):
        if len(cluster.requests) < 14:
            return call(device, method, **arguments)
        return cluster.threads.submit(lambda: {"lost": "the connection to the cluster ended"})

    cluster.call = failing
    report = tune(tmp_path / "tuned.json").report
    kernels, graphs = entries(tmp_path / "tuned.json")[H100["name"]]
    assert sum(len(kernel.tried) for kernel in kernels) == report.kernel_trials == 12
    assert not any(graph.finished for graph in graphs)
    assert sum("the connection to the cluster ended" in note for note in report.notes) == 2


def test_the_users_own_choices_hold_on_the_cluster(monkeypatch, tmp_path):
    cluster = NearCluster(RecordedStation()).install(monkeypatch)
    tune(tmp_path / "tuned.json", disable=["epilogue"])
    entrants = [each for text in cluster.requests for each in json.loads(text).get("entrants", ())]
    assert entrants and all("epilogue" in each["disabled"] for each in entrants)
    assert "epilogue" not in entries(tmp_path / "tuned.json")[H100["name"]][1][0].disabled


def test_a_training_graph_from_a_cpu_gets_a_warning_note(monkeypatch, tmp_path):
    NearCluster(RecordedStation()).install(monkeypatch)
    report = tune(tmp_path / "tuned.json", (torch.nn.Linear(32, 32), torch.randn(16, 32)), trials=10).report
    assert report.kernel_trials and any("records training and autocast in other ops" in note for note in report.notes)
