import errno
import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from filelock import FileLock

from autotune.config import ConfigSaveError, ConfigStore, ConfigWarning, DeviceKey, default_path
from autotune.config.store import update_file
from compiler.support.paths import cache_dir
from tests.autotune.config.samples import GPU, MATMUL, SAMPLE, graph, graphs_in, kernel, kernels_in, save, tiled

ROOT = Path(__file__).parents[3]
PRELUDE = "import os, sys; from tests.autotune.config.samples import kernel, save; path = sys.argv[1]\n"


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "net.json"
    path.write_bytes(SAMPLE.read_bytes())
    return path


def lock_of(path):
    return path.with_name(f".{path.name}.lock")


def others_beside(path):
    return set(path.parent.iterdir()) - {path, lock_of(path)}


def run_python(code, path):
    return subprocess.run([sys.executable, "-c", PRELUDE + code, path], cwd=ROOT, timeout=300).returncode


def test_a_save_makes_its_folder_and_leaves_no_draft(tmp_path):
    path = save(tmp_path / "a" / "b" / "net.json", kernel(), graph())
    assert (kernels_in(path), graphs_in(path)) == ([kernel()], [graph()])
    assert not others_beside(path)


def test_with_nothing_recorded_nothing_is_written(tmp_path):
    save(tmp_path / "net.json")
    assert not list(tmp_path.iterdir())


def test_a_new_result_replaces_the_one_it_resumed_from_even_if_slower(tmp_path):
    path = save(tmp_path / "net.json", graph(50))
    store = ConfigStore.open(path)
    for time in (60, 70):
        store.record(GPU, graph(time - 1))
        store.record(GPU, graph(time))
        store.save()
        assert graphs_in(path) == [graph(time)]


def test_what_another_process_saved_meanwhile_is_merged(tmp_path):
    path = tmp_path / "net.json"
    store = ConfigStore.open(path)
    store.record(GPU, kernel(times={32: 6.0}))
    store.record(GPU, graph(70))
    save(path, kernel(times={64: 5.0}), graph(60))
    store.save()
    assert kernels_in(path)[0].best == ((5.0, tiled(64)), (6.0, tiled(32)))
    assert graphs_in(path) == [graph(60)]


def test_eight_processes_lose_no_entry(tmp_path):
    code = """
for worker in range(8):
    if os.fork() == 0:
        for index in range(15):
            save(path, kernel(f"matmul-{worker}-{index}"))
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(8)]))
"""
    path = tmp_path / "net.json"
    assert run_python(code, path) == 0
    assert len(kernels_in(path)) == 8 * 15
    assert not others_beside(path)


def test_a_kill_during_a_save_leaves_the_old_file_and_no_stale_lock(path):
    assert run_python("os.fsync = lambda _: os.kill(os.getpid(), 9); save(path, kernel())", path) == -signal.SIGKILL
    assert path.read_bytes() == SAMPLE.read_bytes()
    assert kernel() in kernels_in(save(path, kernel()))
    assert not others_beside(path)


@pytest.mark.parametrize(("call", "code"), [("fsync", errno.ENOSPC), ("open", errno.EROFS), ("replace", errno.EACCES)])
def test_a_failed_save_says_why_and_can_be_tried_again(path, monkeypatch, call, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    store = ConfigStore.open(path)
    store.record(GPU, kernel())
    with monkeypatch.context() as patch, pytest.raises(ConfigSaveError, match=f"net.json: {os.strerror(code)}"):
        patch.setattr(os, call, fail)
        store.save()
    assert path.read_bytes() == SAMPLE.read_bytes()
    assert not others_beside(path)
    store.save()
    assert kernel() in kernels_in(path)


def test_a_read_only_file_is_respected(path):
    path.chmod(0o444)
    with pytest.raises(ConfigSaveError, match="read-only"):
        save(path, kernel())


def test_a_lock_that_is_never_released_is_reported(path, monkeypatch):
    monkeypatch.setattr("autotune.config.store.LOCK_TIMEOUT_S", 0.05)
    with FileLock(lock_of(path)), pytest.raises(ConfigSaveError, match="another process"):
        save(path, kernel())


def test_a_field_too_deep_to_write_fails_the_save_and_keeps_the_file(path):
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(ConfigSaveError, match="nested too deep"):
        update_file(path, lambda config: config.extra.update(deep=deep))
    assert path.read_bytes() == SAMPLE.read_bytes()


def test_a_file_damaged_during_the_search_is_not_overwritten(path):
    store = ConfigStore.open(path)
    store.record(GPU, kernel())
    path.write_text("<<<<<<< HEAD\n")
    with pytest.raises(ConfigSaveError, match="line 1: git conflict"):
        store.save()
    assert path.read_text() == "<<<<<<< HEAD\n"


def test_symlinks_and_permissions_are_kept(path):
    path.chmod(0o660)
    link = path.with_name("link.json")
    link.symlink_to(path.name)
    save(link, kernel())
    assert link.is_symlink()
    assert kernel() in kernels_in(path)
    assert path.stat().st_mode & 0o777 == 0o660


def test_a_relative_path_outlasts_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = ConfigStore.open("net.json")
    store.record(GPU, kernel())
    monkeypatch.chdir(tmp_path.parent)
    store.save()
    assert kernels_in(tmp_path / "net.json") == [kernel()]


def test_a_save_keeps_what_it_could_not_use(path):
    document = json.loads(path.read_text()) | {"comment": "ours"}
    device = document["devices"][1]
    device["driver"] = 580
    device["kernels"][0]["future"] = [1]
    device["kernels"] += [{"signature": "scan-1", "best_us": "?"}, 7]
    path.write_text(json.dumps(document))
    save(path, kernel(MATMUL, version=5))
    after = json.loads(path.read_text())
    assert (after["comment"], after["devices"][1]["driver"]) == ("ours", 580)
    assert after["devices"][0] == document["devices"][0]
    assert all(entry in after["devices"][1]["kernels"] for entry in device["kernels"])


def test_tuning_again_mends_a_malformed_entry(path):
    path.write_text(path.read_text().replace("7.25", '"fast"'))
    assert '"fast"' not in save(path, kernel(MATMUL)).read_text()


def test_devices_do_not_mix(tmp_path):
    other = DeviceKey(GPU.name, "sm80")
    path = save(save(tmp_path / "net.json", graph(1)), graph(2), device=other)
    assert (graphs_in(path), graphs_in(path, other)) == ([graph(1)], [graph(2)])


def test_a_damaged_default_file_is_a_warning_and_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
    with warnings.catch_warnings(action="error"):
        assert ConfigStore.open(None, must_exist=True).path == tmp_path / "tuned.json"
    default_path().write_text('{"nbtune_config"')
    with pytest.warns(ConfigWarning, match="truncated"):
        store = ConfigStore.open(None, must_exist=True)
    store.record(GPU, kernel())
    with pytest.raises(ConfigSaveError):
        store.save()
    assert default_path().read_text() == '{"nbtune_config"'


def test_warnings_are_given_once_and_bounded(path):
    store = ConfigStore.open(path)
    with pytest.warns(ConfigWarning) as given:
        for index in range(100):
            store.skip(f"entry {index // 2}")
    assert [str(warning.message) for warning in given] == store.warnings
    assert len(store.warnings) == 11


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's cache folder")
def test_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("NBTUNE_CACHE_DIR", "~/mine")
    assert cache_dir() == tmp_path / "mine"
    monkeypatch.setenv("NBTUNE_CACHE_DIR", "")
    assert cache_dir() == tmp_path / "xdg" / "nbtune"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_dir() == tmp_path / ".cache" / "nbtune"
