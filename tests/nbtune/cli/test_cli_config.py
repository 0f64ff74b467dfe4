import json
import random
from pathlib import Path

import pytest

from autotune.config import DeviceKey, Pick
from nbtune.cli import config_views
from tests.autotune.config.samples import MATMUL, SAMPLE, graph, graphs_in, kernel, kernels_in, save, tiled
from tests.autotune.config.test_config_reader import mutate_values


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_show_lists_each_device_and_entry(run):
    status, out, err = run("config", "show", SAMPLE)
    assert (status, err) == (0, "")
    assert "Example GPU (sm90): 1 graph, 2 kernels" in words(out)
    row = f"{MATMUL} v1 linear + relu float16 k=576 m=3136 n=64 7.25 us 4 tried, finished tiled block_m=64 warps=4"
    assert row in words(out)
    assert "1.8405 ms 0 tried, unfinished without channels_last, 0 picks, eager is faster" in " ".join(words(out))


def test_show_without_a_file_reads_the_default(run):
    assert "Nothing is tuned yet" in run("config", "show").out
    save(None, kernel())
    assert "matmul-000000000001" in run("config", "show").out


def test_show_says_when_it_stops_short(run, monkeypatch):
    monkeypatch.setattr(config_views, "USUAL_ROWS", 1)
    assert "--all" in run("config", "show", SAMPLE).out
    assert "pointwise-90b1e6a4c7d8 v1" in run("config", "show", SAMPLE, "--all").out


def test_show_and_merge_warn_of_a_malformed_entry(run):
    Path("bad.json").write_text(SAMPLE.read_text().replace("7.25", "-1"))
    for status, _, err in (run("config", "show", "bad.json"), run("config", "merge", "bad.json", "-o", "out.json")):
        assert status == 0
        assert (
            err == f"warning: bad.json: cannot use {MATMUL}: a time in best_us is -1, and should be a number above 0.\n"
        )
    assert "malformed" in run("config", "diff", SAMPLE, "out.json").out


def test_a_files_text_stays_text(run):
    text = "[/bold]:smile:\x1b[2J\u202e\n"
    save("odd.json", kernel(text, label=text, dtype=text, tuned_with=text), device=DeviceKey(text, text))
    for arguments in (("show", "odd.json"), ("diff", SAMPLE, "odd.json")):
        out = run("config", *arguments).out
        assert r"[/bold]:smile:\x1b[2J\u202e\n" in out
        assert out.replace("\n", "").isprintable()


def test_diff_says_what_changed(run):
    save("a.json", kernel("same"), kernel("gone"), kernel("k", {64: 5.0}), graph(9, picks={"k": Pick(tiled(64), 1)}))
    save("b.json", kernel("same"), kernel("new"), kernel("k", {32: 4.0}), graph(8, picks={"k": Pick(tiled(32), 1)}))
    status, out, _ = run("config", "diff", "a.json", "b.json")
    assert status == 0
    assert words(out) == [
        "Example GPU (sm90)",
        f"~ {graph().key} 9 us -> 8 us; k: tiled block_m=64 warps=4 (v1) -> tiled block_m=32 warps=4 (v1)",
        "- gone v1 float16 m=64 5 us, tiled block_m=64 warps=4",
        "~ k v1 float16 m=64 5 us -> 4 us; tiled block_m=64 warps=4 -> tiled block_m=32 warps=4",
        "+ new v1 float16 m=64 5 us, tiled block_m=64 warps=4",
        "1 added, 1 removed, 2 changed.",
    ]
    assert run("config", "diff", "a.json", "b.json", "--exit-code").status == 1


def test_diff_ignores_layout(run):
    Path("b.json").write_text(json.dumps(json.loads(SAMPLE.read_text()), sort_keys=True), encoding="utf-16")
    assert run("config", "diff", SAMPLE, "b.json", "--exit-code") == (0, "No differences.\n", "")


def test_merge_keeps_the_faster_in_any_order(run):
    save("a.json", kernel("a"), graph(9))
    save("b.json", kernel("b"), graph(8))
    assert run("config", "merge", "a.json", "b.json", "-o", "ab.json").status == 0
    assert run("config", "merge", "b.json", "a.json", "-o", "a.json").status == 0
    assert Path("ab.json").read_bytes() == Path("a.json").read_bytes()
    assert graphs_in(Path("ab.json")) == [graph(8)]
    assert kernels_in(Path("ab.json")) == [kernel("a"), kernel("b")]


def test_merge_keeps_what_the_output_held(run):
    save("out.json", kernel())
    assert "already held" in run("config", "merge", SAMPLE, "-o", "out.json").out
    assert kernel() in kernels_in(Path("out.json"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "absent.json"], "absent.json does not exist"),
        (["show", "."], "is a folder"),
        (["show", "notes.txt"], "notes.txt, line 1: not a tuned config"),
        (["diff", SAMPLE, "notes.txt"], "notes.txt, line 1"),
        (["merge", SAMPLE, "notes.txt", "-o", "out.json"], "notes.txt, line 1"),
        (["merge", SAMPLE, "-o", "notes.txt"], "Not saved"),
        (["merge", SAMPLE, "-o", "notes.txt/out.json"], "Could not save"),
        (["merge", SAMPLE, "-o", "."], "not a regular file"),
        (["merge", SAMPLE, "-o", "x" * 300], "Could not save"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(run, arguments, message):
    Path("notes.txt").write_text("mine")
    status, out, err = run("config", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    Path(".notes.txt.lock").unlink(missing_ok=True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"notes.txt": "mine"}


def test_fuzzed_files_never_crash_a_command(run):
    rng = random.Random(1)
    for _ in range(60):
        Path("a.json").write_bytes(mutate_values(rng))
        for arguments in (("show", "a.json"), ("diff", SAMPLE, "a.json"), ("merge", "a.json", "-o", "b.json")):
            status, out, err = run("config", *arguments)
            assert status in (0, 2)
            assert (out + err).replace("\n", "").isprintable()
