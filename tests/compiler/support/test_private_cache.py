"""The cache holds code that runs, and the names of the user's models, so no other user may read or write it."""

import os
import stat
import sys

import pytest

from autotune.config import ConfigStore
from compiler.support import cache
from tests.autotune.config.samples import kernel, save

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX permissions.")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(folder := tmp_path / "caches" / "nbtune"))
    before = os.umask(0)
    yield folder
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("write", [lambda: cache.put("key", b"value"), lambda: save(None, kernel())])
def test_a_new_folder_and_all_in_it_are_private(folder, write):
    write()
    assert mode(folder) == 0o700
    assert {mode(each) for each in folder.rglob("*") if each.is_file()} == {0o600}
    assert all(mode(each) == 0o700 for each in folder.rglob("*") if each.is_dir())


@pytest.mark.parametrize("read", [lambda: cache.get("key"), lambda: ConfigStore.open(None)])
def test_an_open_folder_is_closed_even_by_a_reader(folder, read):
    folder.mkdir(0o777, parents=True)
    read()
    assert (mode(folder), mode(folder.parent)) == (0o700, 0o777)


@pytest.mark.parametrize("is_sticky", [False, True])
def test_a_folder_of_everyones_or_anothers_stays_open_and_our_files_do_not(folder, is_sticky, monkeypatch):
    folder.mkdir(parents=True)
    folder.chmod(before := 0o1777 if is_sticky else 0o777)
    if not is_sticky:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    cache.put("key", b"value")
    save(None, kernel())
    assert (mode(folder), mode(folder / "built"), mode(folder / "tuned.json")) == (before, 0o700, 0o600)
    assert cache.get("key") == b"value"


def test_a_named_config_is_for_sharing(folder, tmp_path):
    assert mode(save(tmp_path / "net.json", kernel())) == 0o666
