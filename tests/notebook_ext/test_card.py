import json
import re
from dataclasses import replace

import pytest

from autotune.report.progress import Progress
from autotune.report.report import FleetReport, KernelReport, Report
from compiler.engine.settings import Fallback
from compiler.ir.graph import Origin
from compiler.support.errors import UsageError
from notebook_ext.card import card_bundle, render_card
from notebook_ext.live import LiveDisplay
from tests.notebook_ext.pages import Page

SOURCE = "@triton.jit\ndef kernel(x, y):\n    # relu\n    index = tl.arange(0, 128)\n    mask = index < 100\n"
ORIGIN = Origin("/tmp/ipykernel_12/345.py", 4, "return self.conv(x).relu()", "conv")
KERNEL = KernelReport(
    "k", "matmul", "matmul + relu", {"m": 8}, "float16", 2, "tiled", {"warps": 4}, [ORIGIN], SOURCE, 3.5
)
REPORT = Report(
    "Net", "A GPU", "gpu", eager_ms=2.0, compiled_ms=0.25, speedup=8.0, speedup_range=(7.5, 8.5), kernels=[KERNEL]
)


def test_the_card_has_times_error_kernels_fallbacks_and_notes():
    fallback = Fallback("graph_break", "print", "<ipython-input-3-ab12>:7", "it has a side effect")
    report = replace(REPORT, error=3e-4, eager_error=5e-4, fallbacks=[fallback], notes=["Call .eval()."])
    html = render_card(report)
    expected = ["8.00", "7.50 to 8.50", "2 ms", "0.25 ms", "3.0e-04", "5.0e-04", "matmul + relu", "warps=4", SOURCE]
    for text in (*expected, "cell line 4 in conv", "cell line 7", "it has a side effect", "Call .eval()."):
        assert text in Page(html).text
    assert '<span class="nbt-k">def</span>' in html


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"speedup": None}, "No measurable gain"),
        ({"mode": "interpreter"}, "says nothing of speed"),
        ({"mode": "eager"}, "Runs eagerly"),
        ({"mode": "pending"}, "Not compiled yet"),
    ],
)
def test_no_gain_is_claimed_where_there_is_none(changes, verdict):
    text = Page(render_card(replace(REPORT, **changes))).text
    assert verdict in text and "faster" not in text


def test_users_text_stays_text():
    text = '"><img src=x onerror=alert(1)>'
    origins = [Origin(text, 1, text, text)]
    kernel = KernelReport(text, text, text, {text: 1}, text, 1, text, {text: 1}, origins, f"# {text}\n{text}")
    fallbacks = [Fallback("failed", text, text, text)]
    report = Report(
        text, text, "gpu", kernels=[kernel], fallbacks=fallbacks, notes=[text], disabled=[text], config=text
    )
    page = Page(render_card(replace(report, fusions=[text], fleet=[FleetReport(text, 1)])))
    assert not page.names & {"img", "onerror", "src", "script"}
    assert text in page.text


@pytest.mark.parametrize("word", ["why ", '"<\N{CJK UNIFIED IDEOGRAPH-4E2D}'])
def test_a_huge_models_output_stays_under_a_megabyte(word):
    text = word * 1000
    origins = [Origin(f"{text}{line}", line, f"{line}{text}", text) for line in range(20)]
    kernels = [replace(KERNEL, label=text, source=SOURCE * 60, origins=origins)] * 2000
    fallbacks = [Fallback("unsupported", text, text, text)] * 2000
    bundle = card_bundle(replace(REPORT, kernels=kernels, fallbacks=fallbacks, notes=[text[:600]] * 2000))
    assert len(json.dumps(bundle)) < 1_000_000
    assert "more in <code>report.to_dict()" in bundle["text/html"]


def test_each_kernel_names_the_lines_or_modules_that_it_fuses():
    cell = [replace(ORIGIN, line=line, code=f"step({line})") for line in (9, 4, 5, 6)]
    library = [Origin("/env/site-packages/vision/resnet.py", 93, "out = self.bn(out)", "layer1.0")]
    kernels = [replace(KERNEL, origins=each) for each in (cell, library, [Origin(module="0"), Origin(module="1")])]
    text = Page(render_card(replace(REPORT, kernels=kernels, fusions=["epilogue"]))).text
    for words in ("cell lines 4\N{EN DASH}6, 9", "step(9)", "resnet.py line 93", "modules 0, 1", "epilogue"):
        assert words in text
    assert "vision/resnet.py:93 in layer1.0" in text and "site-packages" not in text


@pytest.mark.parametrize(
    ("where", "shown"),
    [
        (r"C:\Users\Ann Lee\AppData\Local\Temp\ipykernel_12\345.py:4", "cell line 4"),
        (r"C:\Program Files\Python\Lib\site-packages\vision\resnet.py:93", r"vision\resnet.py:93"),
        ("/Users/ann/My Envs/lib/site-packages/vision/resnet.py:93", "vision/resnet.py:93"),
        ("/data/net.json or a / b at /tmp/ipykernel_12/345.py:4", "/data/net.json or a / b at cell line 4"),
        (r"D:\net.json at C:\Temp\ipykernel_12\345.py:4", r"D:\net.json at cell line 4"),
    ],
)
def test_a_path_is_shortened_whole_and_the_words_around_it_stay(where, shown):
    assert f"See {shown} now." in Page(render_card(replace(REPORT, notes=[f"See {where} now."]))).text


def test_a_fleet_has_a_row_for_each_kind_of_gpu_and_its_gains_are_told_only_there():
    local = replace(REPORT, kernel_trials=70, search_seconds=9.0)
    fleet = [FleetReport("H100", 4, 50, 2.0, 1.25), FleetReport("T4", 1, 20, 9.5), FleetReport("L4", 2)]
    html = render_card(replace(local, fleet=fleet))
    cells = " ".join(Page(html.replace("<td", " <td")).text.split())
    assert "H100 4 50 2 ms 1.25 ms T4 1 20 9.5 ms no measurable gain L4 2 0 not timed" in cells
    assert "70 trials in 9 s" in cells and "gain from it" not in cells
    text = Page(render_card(local)).text
    assert "no measurable gain from it" in text and "Fleet" not in text


def test_memory_is_eagers_beside_ours():
    report = replace(REPORT, eager_bytes=3 << 20, compiled_bytes=1000 << 10, prepared_bytes=22 << 10, frozen=True)
    for text in (Page(render_card(report)).text, repr(report)):
        assert "3 MB eager, 0.977 MB compiled at a call's peak; 22 KB of repacked weights" in text


def test_a_saved_report_is_one_page_that_loads_nothing(tmp_path):
    replace(REPORT, model="</title>Net").save(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.startswith("<!DOCTYPE html>") and html.count("</title>") == 1 and SOURCE in Page(html).text
    assert not re.search(r"src=|href=|url\(|@import|<script", html)


@pytest.mark.parametrize(
    ("name", "words"), [("model.py", "such as 'report.html'"), ("no/folder.html", "Could not save")]
)
def test_a_report_is_not_saved_over_another_kind_of_file_or_nowhere(tmp_path, name, words):
    with pytest.raises(UsageError, match=words):
        REPORT.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_progress_is_redrawn_in_place_and_cleared_after_an_error(shell, monkeypatch):
    published = []
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **how: published.append((data["text/html"], how)))
    with pytest.raises(KeyboardInterrupt), LiveDisplay() as live:
        for elapsed, best in ((1.0, 2.0), (1.01, 1.8), (2.0, 1.5)):
            live(Progress("kernels", elapsed, 0.5, 30.0, 12, 2.0, best))
        raise KeyboardInterrupt
    first, button, _, last, cleared, no_button = (html for html, _ in published)
    assert "Running the model eagerly" in first and cleared == no_button == "" and "interrupt-kernel" in button
    assert all(text in Page(last).text for text in ("Tuning kernels", "30 s left", "12 trials", "best 1.5 ms"))
    assert 'd="M0 0H0V0H1V36.6H100V100H100"' in last
    assert len({how["transient"]["display_id"] for _, how in published}) == 2
