import json

import pytest

from benchmarks.tables import render_headline, update

PAGE = "Before.\n<!-- table: tuning -->\nstale\n<!-- end -->\nAfter.\n"
UNTUNED = {"commit": "abc", "versions": {"torch": "2.11.0", "triton": "3.6.0"}, "default_ms": 4.0, "nbtune_ms": 4.0}
TUNED = UNTUNED | {"budget": 10.0, "search_seconds": 9.87, "trials": 30, "kernel_trials": 20}


def updated(folder, **workloads):
    (folder / "h100.json").write_text(json.dumps({"device": "A GPU", "workloads": workloads}))
    (page := folder / "page.md").write_text(PAGE)
    update(page, folder)
    return page.read_text().splitlines()


def test_a_marked_table_gets_the_workloads_that_have_its_figures(tmp_path):
    lines = updated(tmp_path, a=TUNED, b=TUNED | {"nbtune_ms": 1.0}, c=UNTUNED)
    assert lines[:2] == PAGE.splitlines()[:2]
    assert lines[4:] == [
        "| `a` | 10 | 9.9 | 30 | 20 | 1.00x |",
        "| `b` | 10 | 9.9 | 30 | 20 | 4.00x |",
        "| Geometric mean |  |  |  |  | **2.00x** |",
        "",
        "A GPU; torch 2.11.0, Triton 3.6.0, commit abc.",
        "<!-- end -->",
        "After.",
    ]


@pytest.mark.parametrize(("entry", "message"), [(TUNED | {"problem": "NaN"}, "is wrong"), (UNTUNED, "No workload")])
def test_a_wrong_answer_or_an_empty_table_leaves_the_page_alone(tmp_path, entry, message):
    with pytest.raises(SystemExit, match=message):
        updated(tmp_path, a=entry)
    assert (tmp_path / "page.md").read_text() == PAGE


def test_the_headline_weighs_each_model_of_the_two_tables_alike(tmp_path):
    files = {"h100.json": {"bert-b1": 8.0, "gpt2-b4": 100.0}, "h100-field.json": {"a": 1.0, "b": 1.0}}
    for file, gains in files.items():
        workloads = {name: {"inductor_ms": gain, "default_ms": 2.0, "nbtune_ms": 1.0} for name, gain in gains.items()}
        (tmp_path / file).write_text(json.dumps({"device": "A GPU", "workloads": workloads}))
    assert render_headline(tmp_path).splitlines()[-1] == "| All 3 | **1.00x** | **2.00x** | 0.50x (`a`) | 1.00x (`a`) |"
