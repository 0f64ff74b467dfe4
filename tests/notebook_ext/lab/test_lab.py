"""What a user sees and clicks in JupyterLab. The tests share one server, one browser and one kernel."""

import json
import os
import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.notebook_ext.lab.driver import CHROMIUM, PATIENCE_MS, open_lab

NAME = "<img src=x onerror=alert(1)>"
MODEL = f"""
import pathlib, time, torch
from torch import nn
while not pathlib.Path("go").exists():
    time.sleep(0.05)

def forward(self, x):
    x = self.layers[{NAME!r}](x).relu()
    return x.cummax(-1).values

model = type({NAME!r}, (nn.Module,), {{"forward": forward}})().eval()
model.layers = nn.ModuleDict({{{NAME!r}: nn.Conv2d(8, 8, 3)}})
model(x := torch.randn(2, 8, 8, 8))
"""
SLOW_TRIALS = """
import autotune.search.tuner
patch.setattr("autotune.search.model_search.TRIAL_SECONDS", 120)  # Or the search would end before the click.
"""
SIMULATED_GPU = """
import nbtune
from tests.autotune.search.simulation import World
World().install(patch)
simulated = nbtune.autotune({40: 2, 9: 1}, 0, budget=12, config="simulated.json")
simulated.report.explore()
"""
VIEWS = """
import nbtune
from tests.autotune.profiling.samples import Net
net, rows = Net().eval(), torch.randn(16, 32)
fast = nbtune.compile(net, rows, strict=True)
explorer = fast.report.explore()
explorer.fusions.switches["epilogue"].value = False
explorer.fusions.time.click()
display(model_compiled.report, nbtune.profile(fast, rows), nbtune.compare(net, rows, ["nbtune", "absent"]), explorer)
"""
CUT_OFF = """area => {
    const right = element => element.getBoundingClientRect().right;
    const cells = [...area.querySelectorAll('.nbt-card :is(td, th, p, button)')].filter(each => each.offsetWidth);
    return cells.filter(each => right(each) > right(each.closest('.nbt-card')) + 1).map(each => each.textContent);
}"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium: sudo apt-get install chromium")
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.create("live.ipynb")
        lab.run("%load_ext nbtune\nimport pytest\npatch = pytest.MonkeyPatch()")
        yield lab
        assert not lab.dialogs and not lab.outside_requests


@pytest.fixture(scope="module")
def stopped(lab):
    """The cell of a search that was watched and then stopped."""
    lab.run(SLOW_TRIALS)
    cell = lab.start(f"%%compile --tune 1h --config net.json{MODEL}")
    output = lab.output(cell)
    expect(output).to_contain_text("Running the cell")
    (lab.notebooks / "go").touch()
    expect(output).to_contain_text(re.compile(r"s left.*trials?, best [\d.]+ ms", re.DOTALL))
    expect(output.get_by_role("img", name="Best time so far")).to_be_visible()
    output.get_by_role("button", name="Stop").click(delay=400)  # As long as a redraw takes to come round.
    lab.wait()
    lab.run("patch.undo()")
    return cell


def test_progress_appears_and_stop_keeps_the_best_so_far(lab, stopped):
    output = lab.output(stopped)
    expect(output).to_contain_text("The search was interrupted. This is the best so far")
    expect(output.locator("progress, button")).to_have_count(0)
    assert json.loads((lab.notebooks / "net.json").read_text())["devices"][0]["graphs"]
    expect(lab.output(lab.run("torch.allclose(model_compiled(x), model(x), atol=1e-5)"))).to_contain_text("True")


def test_stop_before_the_search_is_one_line(lab):
    output = lab.output(lab.start("%%compile\nimport time; print('asleep', flush=True); time.sleep(3600)"))
    expect(output).to_contain_text("asleep")
    output.get_by_role("button", name="Stop").click()
    lab.wait()
    expect(output).to_have_text("asleep\nKeyboardInterrupt: Stopped in line 2 of the cell.", use_inner_text=True)


def test_the_explorer_times_a_fusion_and_keeps_it(lab, stopped):
    explorer = lab.output(lab.run("model_compiled.report.explore()"))
    switch = explorer.get_by_label("epilogue")
    switch.click()
    explorer.get_by_role("button", name="Time it").click()
    expect(explorer.locator(".nbt-attempts:visible")).to_contain_text(re.compile(r"epilogue o.*ms", re.DOTALL))
    explorer.get_by_role("button", name="Keep in config").click()
    expect(explorer).to_contain_text("Kept epilogue")
    (graph,) = json.loads((lab.notebooks / "net.json").read_text())["devices"][0]["graphs"]
    assert ("epilogue" in graph.get("disabled", [])) != switch.is_checked()
    expect(explorer).to_contain_text(NAME)
    expect(explorer.locator("img")).to_have_count(0)


def test_the_explorer_times_a_knob(lab):
    try:
        explorer = lab.output(lab.run(SIMULATED_GPU))
        expect(explorer).to_contain_text("Which knobs mattered")
        explorer.get_by_label("warps").select_option("1")
        explorer.get_by_role("button", name="Time it").click()
        expect(explorer.locator(".nbt-attempts:visible")).to_contain_text(re.compile(r"warps=1.*x slower", re.DOTALL))
    finally:
        lab.run("patch.undo()")


@pytest.mark.parametrize("trusted", [True, False])
def test_a_reopened_notebook_shows_the_card_and_a_modules_name_stays_text(lab, stopped, trusted):
    lab.command("docmanager:save")
    notebook, name = nbformat.read(lab.notebooks / "live.ipynb", 4), f"trusted-{trusted}.ipynb"
    notebook.cells, notebook.metadata["copy"] = [notebook.cells[stopped]], name
    nbformat.write(notebook, lab.notebooks / name)
    if trusted:
        lab.trust(name)
    lab.open(name)
    try:
        card = lab.output(0)
        for words in (NAME, "aten.cummax", "cell line 9"):
            expect(card).to_contain_text(words)
        expect(card.locator("img")).to_have_count(0)
        expect(card.locator("style")).to_have_count(int(trusted))
        for theme, is_bright in (("Dark", True), ("Light", False)):
            lab.set_theme(theme)
            colour = card.locator(".nbt-verdict").evaluate("element => getComputedStyle(element).color")
            assert (int(re.search(r"\d+", colour)[0]) > 128) == is_bright
    finally:
        lab.open("live.ipynb")


def test_every_view_fits_a_narrow_window(lab, stopped):
    output = lab.output(lab.run(VIEWS))
    expect(output.locator(".nbt-attempts:visible")).to_be_visible()
    output.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    for width in (340, 480, 580, 700):
        output.locator(".nbt-card").evaluate_all(f"all => all.forEach(each => each.style.width = '{width}px')")
        assert output.evaluate(CUT_OFF) == [], width
        assert output.locator(".nbt-code").first.bounding_box()["width"] > 220, width


def test_after_a_reload_the_card_comes_with_the_next_cell(lab, stopped):
    (lab.notebooks / "go").unlink()
    expect(lab.output(lab.start(f"%%compile{MODEL}"))).to_contain_text("Running the cell")
    lab.command("docmanager:save")
    lab.reload()
    (lab.notebooks / "go").touch()
    lab.open("live.ipynb")
    lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status === 'idle'")
    expect(lab.output(lab.run("pass"))).to_contain_text(re.compile("page was reloaded.*aten.cummax", re.DOTALL))


def test_a_reopened_explorer_says_what_it_needs(lab, stopped):
    cell = lab.run("model_compiled.report.explore()")
    expect(lab.output(cell).get_by_label("epilogue")).to_be_visible()
    expect(lab.output(cell).locator(".nbt-closed")).to_be_hidden()
    lab.command("docmanager:save")
    notebook = nbformat.read(lab.notebooks / "live.ipynb", 4)
    notebook.cells = [notebook.cells[cell]]
    nbformat.write(notebook, lab.notebooks / "explorer.ipynb")
    lab.trust("explorer.ipynb")
    lab.open("explorer.ipynb")
    expect(lab.output(0)).to_have_text(re.compile(r"^\s*The explorer needs its running kernel"), use_inner_text=True)
