"""The real station, its made-up weights, and whether a driver with no GPU plans what the GPU itself would."""

import copy
import json
from pathlib import Path

import pytest
import torch

import nbtune
from autotune.fleet.programs import RemotePlan, SharedGraph
from autotune.fleet.station import Station
from autotune.fleet.timer import Racer
from benchmarks.fleet import example
from benchmarks.recorded_station import H100, RecordedStation
from benchmarks.workloads import find_workload
from compiler.engine.planning import Planner
from compiler.frontend import controller_of
from compiler.ir.device import Device
from compiler.kernels.candidate import Choices
from tests.autotune.fleet.support import NearCluster, entries
from tests.autotune.search.interpreting_timer import InterpretingTimer
from tests.models import architectures, workloads
from tests.models.support import assert_right, realistic

TUNED_ON_H100 = Path(__file__).parents[3] / "benchmarks" / "results" / "h100.tuned.json"


class _Captured(BaseException):
    pass


def planner_of(monkeypatch, model, inputs, freeze):
    """Of its first graph. Nothing is built."""

    def stop(*arguments):
        raise _Captured(Planner(*arguments))

    with monkeypatch.context() as patch, pytest.raises(_Captured) as caught:
        patch.setattr("compiler.engine.program.Planner", stop)
        nbtune.compile(model, inputs, freeze=freeze, strict=True)
    return caught.value.args[0]


def signatures(planner):
    return [step.spec.signature for step in planner.plan_for(frozenset()).call_steps if step.spec.kind != "aten"]


@pytest.mark.parametrize("name", ["resnet18-b1", "bert-b1"])
def test_a_driver_with_no_gpu_plans_what_an_h100_recorded(monkeypatch, name):
    model, draw = find_workload(name)("cpu")
    planner = planner_of(monkeypatch, model, draw(), freeze=True).for_gpu()
    kernels, graphs = entries(TUNED_ON_H100)[H100["name"]]
    assert set(signatures(planner)) <= {kernel.signature for kernel in kernels}
    assert planner.key in {graph.key for graph in graphs}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build",
    [
        getattr(workloads, name)
        for name in ["resnet_basic", "resnext", "swin", "swinir", "vit", "bert", "llama", "controlnet"]
    ]
    + [architectures.mobilenet, architectures.qwen2],
)
def test_signatures_and_keys_are_those_made_on_the_gpu(monkeypatch, build, freeze):
    planners = {}
    for device in ("cpu", "cuda"):
        model, draw = realistic(build, torch.float16 if freeze else torch.float32, device)
        planners[device] = planner_of(monkeypatch, model, draw(), freeze).for_gpu()
    assert signatures(planners["cpu"]) == signatures(planners["cuda"])
    assert planners["cpu"].key == planners["cuda"].key


@pytest.mark.parametrize("build", [workloads.resnet_basic, workloads.bert])
def test_a_plan_runs_from_its_message_on_made_up_weights(monkeypatch, build, device):
    model, draw = realistic(build)
    planner = planner_of(monkeypatch, model, draw(), freeze=True)
    if device == "cpu":
        planner.for_gpu = lambda: planner
    graph = SharedGraph(planner)
    plan = RemotePlan(graph, Choices(), Device.from_json(H100))
    request = json.loads(json.dumps({"graph": graph.message, "entrants": [plan.to_message()] * 2}))
    racer = Racer(torch.device(device))
    monkeypatch.setattr("autotune.measure.timing._round", lambda call, count, device: 1.0)
    outcome = racer.race(**request, rounds=1, seconds=0, patience=None)["entrants"][0]
    assert outcome["picks"].keys() == plan.picks.keys() and not outcome["failures"]
    [executable] = racer._executables.values()
    outputs = executable.run(executable.inputs.tensors)
    assert executable.triton_kernels and all(0 < output.std() < 100 for output in outputs)


def test_a_whole_search_with_real_races_in_the_interpreter(monkeypatch, tmp_path):
    station, racer = RecordedStation(), Racer(torch.device("cpu"))
    station.race = lambda **arguments: {"result": json.loads(json.dumps(racer.race(**arguments)))}
    NearCluster(station).install(monkeypatch)
    monkeypatch.setattr(Planner, "for_gpu", lambda planner: planner)
    path = tmp_path / "tuned.json"
    report = nbtune.autotune(lambda x: x.exp() + 1, torch.randn(64), None, 10, config=path, strict=True).report
    assert report.fleet[0].untuned_ms and report.model_trials and not report.failed_trials, report.notes
    assert [graph.finished for graph in entries(path)[H100["name"]][1]] == [True]


class DescribedTimer(InterpretingTimer):
    def describe(self):
        return H100


def test_a_station_builds_checks_and_times_a_kernel(monkeypatch):
    planner = planner_of(monkeypatch, lambda x: x.exp() + 1, torch.randn(64), freeze=True)
    [(spec, _)] = planner.plan_for(frozenset()).tunable()
    [pick] = RemotePlan(SharedGraph(planner), Choices(), Device.from_json(H100)).picks.values()
    station = Station()
    station.timer = f"{__name__}:DescribedTimer"
    try:
        assert station.describe()["device"] == H100
        good = station.time_kernel(spec.to_json(), pick.variant, pick.knobs)
        bad = station.time_kernel(spec.to_json(), pick.variant, dict.fromkeys(pick.knobs, 3))
        assert "AttributeError" in station.race()["error"]
    finally:
        station._worker.close()
    assert good["time_us"] and good["build_seconds"] > 0
    assert bad["reason"] and not bad["untestable"]


@pytest.mark.gpu
@pytest.mark.parametrize("driver", ["cpu", "cuda"])
def test_what_a_station_tuned_is_checked_and_used_on_its_gpu(monkeypatch, tmp_path, driver):
    NearCluster(Station()).install(monkeypatch)
    monkeypatch.setattr("autotune.fleet.station._share_of_cores", lambda: 4)  # It would import Ray.
    (model, x), options = example(), {"config": tmp_path / "tuned.json", "freeze": True, "strict": True}
    tuned = nbtune.autotune(copy.deepcopy(model).to(driver), x.to(driver), budget=None, trials=25, **options)
    [row] = tuned.report.fleet
    assert row.untuned_ms and tuned.report.model_trials, tuned.report
    fast = nbtune.compile(model.cuda(), x.cuda(), **options)
    assert fast.report.config_match == "exact" and fast.report.triton_kernels
    assert_right(fast, model, torch.randn_like(x).cuda())
    if driver == "cuda":
        assert controller_of(tuned).programs[0].executable.picks == controller_of(fast).programs[0].executable.picks
