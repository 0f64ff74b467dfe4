"""A save replaces only a file of its own kind."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import nbtune
from autotune.report.report import Report
from tests.autotune.config.samples import kernel, save
from tests.compiler.saved.support import SAMPLE, compiled

CONFIG = (Path(__file__).parents[2] / "autotune" / "config" / "format-1.tuned.json").read_text()
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
OTHERS = {
    "config": lambda path: path.write_text(CONFIG),
    "config in UTF-16": lambda path: path.write_text(CONFIG, "utf-16"),
    "config in a conflict": lambda path: path.write_text(f"<<<<<<< HEAD\n{CONFIG}=======\n{CONFIG}>>>>>>> theirs\n"),
    "notebook": lambda path: path.write_text(json.dumps({"cells": []})),
    "checkpoint": lambda path: torch.save({"weight": torch.ones(2)}, path),
    "pickle": lambda path: path.write_bytes(pickle.dumps([1])),
    "safetensors": lambda path: save_file({"weight": torch.ones(2)}, path),
    "model": lambda path: shutil.copyfile(SAMPLE, path),
    "page": lambda path: Report("Net").save(path.with_suffix(".htm")) or path.with_suffix(".htm").rename(path),
    "trace": lambda path: path.write_text(json.dumps({"traceEvents": []})),
}
SUFFIXES = {"model": ".nbt", "page": ".html", "profile": ".html", "trace": ".json", "config": ".json"}


@pytest.fixture(scope="module")
def writers():
    profile = nbtune.profile(torch.relu, torch.ones(2))
    return {
        "model": compiled(lambda x: x + 1, torch.ones(2)).save,
        "page": Report("Net").save,
        "profile": profile.save,
        "trace": profile.export_trace,
        "config": lambda path: save(path, kernel()),
    }


@pytest.mark.parametrize("writer", SUFFIXES)
def test_another_kind_of_file_stays_whatever_its_name(writers, writer, tmp_path):
    path = tmp_path / f"file{SUFFIXES[writer]}"
    for name, make in OTHERS.items():
        if not name.startswith("page" if writer == "profile" else writer):
            make(path)
            before = path.read_bytes()
            with pytest.raises(nbtune.NbtuneError, match=r"not an? "):
                writers[writer](path)
            assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path]), name


@pytest.mark.parametrize("writer", SUFFIXES)
def test_the_users_source_stays_even_behind_a_link(writers, writer, tmp_path):
    (source := tmp_path / "net.py").write_text("import torch\n")
    (link := tmp_path / f"link{SUFFIXES[writer]}").symlink_to(source)
    for path in (source, link):
        with pytest.raises(nbtune.NbtuneError):
            writers[writer](path)
    assert source.read_text() == "import torch\n"


@pytest.mark.parametrize("writer", ["model", "trace"])
def test_an_empty_file_and_its_own_kind_are_replaced_under_any_name(writers, writer, tmp_path):
    (path := tmp_path / "result.out").touch()
    for _ in range(2):
        before = path.stat().st_ino
        writers[writer](path)
        assert path.stat().st_size and path.stat().st_ino != before


def test_the_refusal_names_what_is_there(writers, tmp_path):
    (path := tmp_path / "net.json").write_text(CONFIG)
    with pytest.raises(nbtune.NbtuneError, match=r"It is a tuned config, not a saved nbtune model\. Nothing was"):
        writers["model"](path)
    with pytest.raises(nbtune.NbtuneError, match=r"is a tuned config, not a saved model\. Give it to"):
        nbtune.load(path)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_git_lfs_pointer_is_named_and_only_a_models_is_replaced(writers, newline, tmp_path):
    model, config = tmp_path / "net.nbt", tmp_path / "net.json"
    for path in (model, config):
        path.write_text(POINTER, newline=newline)
    for read in (lambda: nbtune.load(model), lambda: nbtune.compile(torch.relu, config=config)):
        with pytest.raises(nbtune.NbtuneError, match=r"a Git LFS pointer, not the \w+\. Run `git lfs pull`"):
            read()
    for writer in ("model", "trace", "config"):
        with pytest.raises(nbtune.NbtuneError, match="Git LFS pointer"):
            writers[writer](config)
    writers["model"](model)
    assert nbtune.load(model, strict=True)(torch.ones(2)).tolist() == [2, 2]
