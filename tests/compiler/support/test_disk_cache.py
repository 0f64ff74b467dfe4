"""The disk cache is bounded, keyed on all that matters, and unharmed by damage or by other processes."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import nbtune
from compiler.build import pool
from compiler.build.triton_private import unpacked
from compiler.engine.planning import Planner
from compiler.engine.settings import Settings
from compiler.ir.device import TARGETS
from compiler.kernels import registry
from compiler.support import cache
from compiler.verify.checking import Expectation
from compiler.verify.verified_cache import has_plan
from tests.support import capture

HOPPER = TARGETS["sm90"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
    return tmp_path / "built"


@pytest.fixture
def source():
    [step] = Planner(capture(torch.tanh, [torch.randn(300)]).graph, "cpu", Settings()).plan_for(frozenset()).steps
    return registry.sources(step.spec, registry.suggestions(step.spec, HOPPER)[0], HOPPER)[0]


def is_built(source, device=HOPPER):
    """As in a new process, which has only the disk."""
    pool._pool._recent.clear()
    before = pool.builds_so_far()
    binary = pool.build(source, device).result()
    assert unpacked(source.request(device.arch), binary).kernel.startswith(b"\x7fELF")
    return pool.builds_so_far() > before


def test_a_kernel_is_built_again_only_if_the_result_could_differ(source, monkeypatch):
    assert [is_built(source), is_built(source), is_built(replace(source, programs=99))] == [True, False, False]
    assert is_built(replace(source, warps=source.warps * 2))
    assert is_built(replace(source, text=source.text.replace("300", "299")))
    assert is_built(replace(source, parameters=tuple(replace(each, alignment=4) for each in source.parameters)))
    assert is_built(replace(source, text=source.text.replace("gdc_", "# gdc_")), TARGETS["sm80"])
    optimised = pool.build(source, HOPPER).result()["metadata"]
    monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    assert is_built(source) and pool.build(source, HOPPER).result()["metadata"] != optimised


@pytest.mark.parametrize(("arch", "warp_size"), [("gfx942", 64), ("gfx1100", 32)])
def test_an_amd_gpu_is_built_for_with_its_own_warp_size(source, arch, warp_size):
    portable = replace(source, text=source.text.replace("gdc_", "# gdc_"))
    binary = pool.build(portable, replace(TARGETS["gfx942"], arch=arch)).result()
    assert json.loads(binary["metadata"])["target"]["warp_size"] == warp_size


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]]
)
def test_a_damaged_entry_is_built_again(source, folder, damage):
    assert is_built(source)
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_built(source), is_built(source)] == [True, False]


def test_a_folder_that_cannot_be_written_costs_one_build(source, folder):
    folder.write_text("not a folder")
    assert is_built(source)
    before = pool.builds_so_far()
    assert pool.build(source, HOPPER).result() and pool.builds_so_far() == before


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_MB", "1")
    cache.put("in use", b"kept")
    (folder / "notes.txt").write_text("mine")
    for number in range(60):
        cache.put(str(number), os.urandom(50_000))
        os.utime(cache._path(str(number)), (number, number))
        assert cache.get("in use") == b"kept"
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 1 << 20
    assert cache.get("0") is None and cache.get("59") and (folder / "notes.txt").exists()


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("NBTUNE_CACHE_MB", "2GB")
    with pytest.raises(nbtune.NbtuneError, match="NBTUNE_CACHE_MB is '2GB'"):
        nbtune.compile(torch.tanh, torch.randn(3))


def test_processes_that_write_read_and_trim_at_once_never_get_a_wrong_entry(monkeypatch, pytestconfig):
    monkeypatch.setenv("NBTUNE_CACHE_MB", "1")
    script = """
import random
from compiler.support import cache
hits = 0
for key in random.choices(range(40), k=400):
    value = random.Random(key).randbytes(60_000)
    found = cache.get(str(key))
    assert found in (None, value)
    hits += found is not None
    cache.put(str(key), value)
print(hits)
"""
    command = [sys.executable, "-c", script]
    running = [subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) for _ in range(4)]
    assert all(0 < json.loads(process.communicate()[0]) < 400 for process in running)


def test_kernels_are_checked_alone_until_they_were_right_with_these_weights(device, monkeypatch):
    monkeypatch.setattr("compiler.verify.verified_cache.has_plan", has_plan)
    checks, check = [], Expectation.check
    monkeypatch.setattr(Expectation, "check", lambda *args, **kwargs: checks.append(check(*args, **kwargs)))
    model, x = torch.nn.LayerNorm(32).eval().to(device), torch.randn(8, 32, device=device)

    def is_checked(**options):
        checks.clear()
        executor = "interpreter" if device == "cpu" else "auto"
        report = nbtune.compile(model, x, strict=True, executor=executor, **options).report
        assert report.triton_kernels and 0 < report.error < 1e-6
        return bool(checks)

    assert [is_checked(), is_checked()] == [True, False]
    model.weight.data += 1
    assert [is_checked(), is_checked()] == [True, False]
    monkeypatch.setattr(registry, "suggestions", lambda *args, ranked=registry.suggestions: ranked(*args)[1:])
    assert is_checked()
