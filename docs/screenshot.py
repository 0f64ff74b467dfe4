"""Makes the README's screenshot in two steps, since a machine with a GPU may have no browser.

python -m docs.screenshot run OUT.ipynb            # On the GPU: needs ipykernel and nbclient.
python -m docs.screenshot take OUT.ipynb OUT.png   # Anywhere: needs JupyterLab, Playwright and Chromium.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[1]
CELLS = (
    """%load_ext nbtune
import torch, torchvision

device, dtype = ("cuda", torch.half) if torch.cuda.is_available() else ("cpu", torch.float)""",
    """%%compile --tune {budget} --freeze --config resnet18.tuned.json
model = torchvision.models.resnet18().eval().to(device, dtype)
image = torch.randn(1, 3, 224, 224).to(device, dtype)
model(image)""",
    "%profile model_compiled(image)",
)


def run(path: Path, budget: str) -> int:
    """A cell that fails is saved with its error, and the others still run."""
    from nbclient import NotebookClient

    cells = [nbformat.v4.new_code_cell(cell.format(budget=budget)) for cell in CELLS]
    notebook = nbformat.v4.new_notebook(cells=cells)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *map(os.path.abspath, _python_path())])
    with tempfile.TemporaryDirectory() as folder:
        try:
            NotebookClient(notebook, timeout=300, allow_errors=True, resources={"metadata": {"path": folder}}).execute()
        finally:
            nbformat.write(notebook, path)
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    for output in outputs:
        print(output.get("data", {}).get("text/plain") or output.get("text") or "\n".join(output.get("traceback", [])))
    return int(any(output.output_type == "error" for output in outputs))


def take(path: Path, image: Path, cell: int, theme: str, expand: bool) -> int:
    from tests.notebook_ext.lab.driver import open_lab

    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), scale=2) as lab:
        shutil.copy(path, lab.notebooks)
        lab.trust(path.name)
        lab.open(path.name)
        lab.set_theme(theme)
        if expand:
            lab.output(cell).get_by_text("Kernels", exact=True).click()
        lab.screenshot(cell, image)
    return 0


def _python_path() -> list[str]:
    return [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(required=True)
    first, second = steps.add_parser("run"), steps.add_parser("take")
    for step, function in ((first, run), (second, take)):
        step.add_argument("path", type=Path)
        step.set_defaults(function=function)
    first.add_argument("--budget", default="20s")
    second.add_argument("image", type=Path)
    second.add_argument("--cell", type=int, default=1, help="1 is the card, and 2 the profile")
    second.add_argument("--theme", choices=["Light", "Dark"], default="Light")
    second.add_argument("--expand", action="store_true", help="open the list of kernels")
    arguments = vars(parser.parse_args())
    return int(arguments.pop("function")(**arguments))


if __name__ == "__main__":
    raise SystemExit(main())
