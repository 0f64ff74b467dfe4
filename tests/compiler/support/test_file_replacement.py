"""A save that goes wrong loses nothing."""

import os
import subprocess
import sys

import pytest

from compiler.support import files


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    (path := tmp_path / "folder" / "net.json").write_bytes(b"old")
    return path


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(path):
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as draft:
        draft.write_bytes(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_two_writers_at_once_do_not_mix(path):
    with files.replacing(path) as draft:
        draft.write_bytes(b"first")
        files.replace_atomically(path, b"second")
    assert path.read_bytes() == b"first"


def test_a_locked_writer_clears_what_a_killed_one_left(path):
    path.with_name(".net.json.tmp").write_bytes(b"half")
    files.replace_atomically(path, b"new", locked=True)
    assert path.read_bytes() == b"new" and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="Needs POSIX links and permissions.")
def test_links_and_permissions_stay_and_the_draft_is_private(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    with files.replacing(link) as draft:
        assert draft.stat().st_mode & 0o077 == 0
        draft.write_bytes(b"new")
    assert link.is_symlink() and path.read_bytes() == b"new" and path.stat().st_mode & 0o777 == 0o640


def test_a_reader_that_blocks_the_move_as_on_windows_is_waited_for(path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, os.replace

    def blocked_at_first(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(files, "_READER_WAIT_S", 60)
    monkeypatch.setattr(os, "replace", blocked_at_first)
    files.replace_atomically(path, b"new")
    assert path.read_bytes() == b"new"


WRITER = """
import sys
from pathlib import Path
from compiler.support import files
with files.replacing(Path(sys.argv[1])) as draft:
    draft.write_bytes(b"theirs")
    draft.with_name(".tmp1234").write_bytes(b"as safetensors makes")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_any_save_in_the_folder_clears_a_killed_ones_draft_but_no_live_ones(path, is_killed, pytestconfig):
    other, pipe = path.with_name("other"), subprocess.PIPE
    command = [sys.executable, "-c", WRITER, other]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        if is_killed:
            writer.kill()
            writer.wait()
        assert len(os.listdir(path.parent)) == 2
        files.replace_atomically(path, b"new")
    left = {each.name: each.read_bytes() for each in path.parent.iterdir()}
    assert left == {"net.json": b"new"} | ({} if is_killed else {"other": b"theirs"})


def test_a_folder_with_no_draft_yet_is_cleared_only_once_it_is_old(path):
    (left := path.with_name(".nbtune-draft-1")).mkdir()
    files.replace_atomically(path, b"new")
    assert left.exists()
    os.utime(left, (0, 0))
    files.replace_atomically(path, b"new")
    assert list(path.parent.iterdir()) == [path]
