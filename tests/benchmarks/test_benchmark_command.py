import json

import pytest
import torch

from benchmarks.command import main

TINY, PARTLY, BROKEN = (f"tests.benchmarks.samples:{name}" for name in ("tiny", "partly_supported", "broken"))


def workloads_in(folder):
    (path,) = (path for path in folder.glob("*.json") if not path.name.endswith(".tuned.json"))
    return json.loads(path.read_text())["workloads"]


@pytest.mark.slow
def test_a_workload_is_tuned_timed_checked_and_replayed(tmp_path):
    options = ["--device", "cpu", "--replay", "--commit", "abc123", "--output", str(tmp_path)]
    assert main([f"{TINY}=2", *options]) == 0

    entry = workloads_in(tmp_path)[TINY]
    for name in ("eager_ms", "default_ms", "nbtune_ms", "nbtune_latency_ms", "replay_ms", "first_call_seconds"):
        assert entry[name] > 0
    assert 0 < entry["error"] < 1e-5 and 0 < entry["eager_error"] < 1e-5
    assert (entry["plan"], entry["problem"], entry["inductor_ms"]) == ("tuned", None, None)
    assert (entry["replay_trials"], entry["replay_config_match"]) == (0, "exact")
    assert (entry["commit"], entry["versions"]["torch"].split("+")[0]) == ("abc123", torch.__version__.split("+")[0])

    config = ["--config", str(tmp_path / "cpu.tuned.json")]
    assert main([TINY, "--startup", "--no-tune", *config, "--device", "cpu", "--output", str(tmp_path / "start")]) == 0
    entry = json.loads((tmp_path / "start" / "cpu-startup.json").read_text())["workloads"][TINY]
    for start in (entry["cold"], entry["warm"]):
        assert set(start["phase_seconds"]) == {"eager", "capture", "plan", "build", "check"}
        assert 0 < sum(start["phase_seconds"].values()) < start["seconds"] and start["config_match"] == "exact"
    assert (entry["rerun"]["trials"], entry["rerun"]["builds"]) == (0, 0)
    assert entry["saved"]["seconds"] > entry["saved"]["phase_seconds"]["plan"] > 0


@pytest.mark.slow
def test_the_default_plan_is_profiled_and_inductor_timed_in_the_same_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Skips its slow trial builds.
    options = ["--inductor", "--profile", "--no-tune", "--no-freeze", "--device", "cpu", "--output", str(tmp_path)]
    assert main([PARTLY, *options]) == 0
    entry = workloads_in(tmp_path)[PARTLY]
    assert (entry["plan"], entry["inductor_mode"], entry["trials"]) == ("default", "reduce-overhead", 0)
    assert entry["inductor_ms"] > 0 and entry["nbtune_ms"] == entry["default_ms"] and entry["guard_ms"] > 0
    assert [fallback["kind"] for fallback in entry["fallbacks"]] == ["unsupported"]
    assert entry["profile"]["kernels"] and entry["profile"]["unsupported_share"] > 0
    assert "Gain over Inductor" in capsys.readouterr().out


def test_a_workload_that_fails_is_recorded_and_fails_the_run(tmp_path):
    assert main([BROKEN, "--no-tune", "--no-freeze", "--device", "cpu", "--output", str(tmp_path)]) == 1
    assert workloads_in(tmp_path)[BROKEN]["failures"] == {"nbtune": "RuntimeError: no such model"}
    assert [path.name for path in tmp_path.iterdir()] == ["cpu-unfrozen.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet18"], "resnet18-b1"),
        (["tests.benchmarks.samples:absent"], "Cannot load"),
        (["--budget", "soon"], "The budget is 'soon'"),
        (["--jobs", "0"], "1 or more"),
        (["--memory"], "Leave it out on a CPU"),
        (["--startup"], "--startup needs --no-tune"),
        (["--no-tune", "--replay"], "--replay needs a config"),
        (["--no-tune", "--config", "absent.json"], "absent.json does not exist"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--device", "cpu", "--output", str(tmp_path)])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
