"""The example notebooks, at their CPU sizes and with short searches."""

import os
import re
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

ROOT = Path(__file__).parents[2]


def run_in_one_kernel(notebooks, folder):
    """Importing torch takes longer than most of them do."""
    reset = "%reset -f"
    cells = [cell for notebook in notebooks for cell in (*notebook.cells, nbformat.v4.new_code_cell(reset))]
    for number, cell in enumerate(cells):
        cell.id, cell.source = str(number), re.sub(r'(--tune |budget=")\d+s', r"\g<1>2s", cell.source)
    whole = nbformat.v4.new_notebook(metadata=notebooks[0].metadata)
    whole.cells = cells
    nbclient.NotebookClient(whole, resources={"metadata": {"path": folder}}).execute()


def outputs(notebook, words):
    (cell,) = (cell for cell in notebook.cells if cell.cell_type == "code" and words in cell.source)
    return [output.get("data") or {"text/plain": output.text} for output in cell.outputs]


def test_all_notebooks_run_and_keep_their_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebooks = {path.stem: nbformat.read(path, as_version=4) for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
    run_in_one_kernel(list(notebooks.values()), tmp_path)
    pipeline, bottleneck, quickstart, sharing, failures = notebooks.values()

    card, name = outputs(quickstart, "%%compile")
    assert "@triton" in card["text/html"] and "<progress" not in card["text/html"]
    assert name["text/plain"] == "The compiled model is model_compiled."
    *progress, card = outputs(quickstart, "nbtune.compile(")
    assert [each["text/html"] for each in progress] == ["", ""] and "match: exact" in card["text/html"]
    assert "@triton" in (tmp_path / "quickstart.html").read_text()

    assert "transformer" in outputs(pipeline, "%profile")[-1]["text/html"]
    card, name, labels = outputs(pipeline, "%%compile")
    assert "classify.model" in card["text/html"] and "classify_compiled" in name["text/plain"]
    assert re.findall("NEGATIVE|POSITIVE", labels["text/plain"]) == ["NEGATIVE", "POSITIVE"]

    assert "masked_fill" in outputs(bottleneck, "%profile model(x)")[-1]["text/html"]
    assert "scaled_dot_product_attention" in outputs(bottleneck, "%%profile")[-1]["text/html"]

    assert outputs(sharing, "theirs.report.trials")[-1]["text/plain"] == "('exact', 0)"
    assert outputs(sharing, "for rows in")[-1]["text/plain"] == "['exact', 'exact']"

    for function, kind in (("branching", "graph_break"), ("running_max", "unsupported"), ("two_kernels", "failed")):
        assert f"Fallbacks {kind}:" in outputs(failures, f"def {function}")[-1]["text/plain"]
    assert len(outputs(failures, "except nbtune")[-1]["text/plain"].splitlines()) == 2

    page, _ = pytest.importorskip("nbconvert").HTMLExporter().from_notebook_node(quickstart)
    assert "with the lines that each fuses" in page
