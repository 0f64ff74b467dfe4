"""`storage=`: trials outlive the process, and a storage's faults cost the search nothing."""

import io
import json
from wsgiref.util import setup_testing_defaults

import optuna
import pytest

import nbtune
from tests.autotune.search.simulation import SPACES, World

MODEL = {40: 2, 8: 1}


def tune(monkeypatch, path, storage, trials=20):
    World().install(monkeypatch)
    return nbtune.autotune(MODEL, (), budget=None, trials=trials, config=path, storage=storage).report


def studies(storage):
    return {name: optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)}


def kernel_trials(storage):
    found = [study for study in studies(storage).values() if study.user_attrs["unit"] == "microseconds"]
    return [trial for study in found for trial in study.trials if trial.value is not None]


@pytest.fixture(params=["sqlite", "journal"])
def reopen(request, tmp_path):
    if request.param == "sqlite":
        return lambda: f"sqlite:///{tmp_path}/studies.db"
    return lambda: optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "log")))


def test_each_trial_is_stored_once_with_its_knobs_values(monkeypatch, tmp_path, reopen):
    first = tune(monkeypatch, tmp_path / "tuned.json", reopen())
    assert len(kernel_trials(reopen())) == first.kernel_trials > 0
    second = tune(monkeypatch, tmp_path / "tuned.json", reopen(), trials=60)
    trials = kernel_trials(reopen())
    assert len(trials) == first.kernel_trials + second.kernel_trials > first.kernel_trials
    assert {trial.params.get("tiled.block", 16) for trial in trials} <= set(SPACES["tiled"]["block"])
    units = [study.user_attrs["unit"] for name, study in studies(reopen()).items() if " on Simulated [" in name]
    assert units.count("microseconds") == len(MODEL) and "milliseconds" in units


def test_the_dashboard_opens_every_study(monkeypatch, tmp_path):
    dashboard, url = pytest.importorskip("optuna_dashboard"), f"sqlite:///{tmp_path}/studies.db"
    tune(monkeypatch, tmp_path / "tuned.json", url)
    application = dashboard.wsgi(url)

    def get(path):
        request, statuses = {"PATH_INFO": path, "wsgi.input": io.BytesIO()}, []
        setup_testing_defaults(request)
        body = b"".join(application(request, lambda status, *_: statuses.append(status)))
        assert statuses == ["200 OK"]
        return json.loads(body)

    listed = get("/api/studies")["study_summaries"]
    assert len(listed) == len(MODEL) + 1
    assert all(get(f"/api/studies/{study['study_id']}")["best_trials"] for study in listed)


def test_a_storage_that_fails_costs_only_its_copy(monkeypatch, tmp_path):
    class Failing(optuna.storages.InMemoryStorage):
        def create_new_trial(self, *args, **kwargs):
            raise OSError("lost postgresql://me:hunter2@db/studies")

    report = tune(monkeypatch, tmp_path / "tuned.json", Failing())
    [note] = [note for note in report.notes if "Not all trials reached the storage" in note]
    assert "me:***@db" in note and report.tuning_gain
    assert tune(monkeypatch, tmp_path / "tuned.json", None).config_match == "exact"


@pytest.mark.parametrize("storage", ["studies.db", 3, "sqlite:////no/such/folder/a.db", "nosuch://me:hunter2@db/a"])
def test_a_bad_storage_is_refused_before_anything_is_compiled(storage):
    with pytest.raises(nbtune.NbtuneError, match="Give an Optuna storage") as caught:
        nbtune.autotune(lambda: 1 / 0, (), storage=storage)
    assert "hunter2" not in str(caught.value) and len(str(caught.value).splitlines()) <= 2
