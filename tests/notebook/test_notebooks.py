from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

ROOT = Path(__file__).parents[2]


def test_the_quickstart_runs_and_saves_its_cards(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "notebooks/quickstart.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("--tune 60s", "--tune 2s")
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    assert [path.name for path in tmp_path.glob("*.json")] == ["quickstart.tuned.json"]
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    (magic,) = (cell for cell in cells if cell.source.startswith("%%compile"))
    card, name = magic.outputs
    assert "@triton" in card.data["text/html"] and "<progress" not in card.data["text/html"]
    assert name.data["text/plain"] == "The compiled model is model_compiled."
    (reloaded,) = (cell for cell in cells if "nbtune.compile(" in cell.source)
    progress, _, card = reloaded.outputs
    assert progress.data["text/html"] == ""
    assert "match: exact" in card.data["text/html"]
