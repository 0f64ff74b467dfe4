"""A user's script that makes the main public calls, and prints what it saw as JSON on its last line."""

import contextlib
import io
import json
import sys
from pathlib import Path

import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

from autotune import autotune


def make():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
    return model.eval(), torch.randn(2, 3, 8, 8)


def tuning(model, x):
    """First, since it must work before `nbtune` is imported."""
    fast = autotune(model, x, strict=True, config="net.tuned.json", trials=2)
    torch.testing.assert_close(fast(x), model(x))
    fast.report.save("report.html")
    return {"trials": fast.report.trials, "page": Path("report.html").read_text(encoding="utf-8")}


def backend(model, x):
    """Second, so that torch has to find it by its entry point."""
    torch.testing.assert_close(torch.compile(model, backend="nbtune", options={"strict": True})(x), model(x))
    [report] = sys.modules["nbtune.backend"].reports()
    return report.to_dict()


def calls(model, x):
    import nbtune

    fast = nbtune.compile(model, x, freeze=True, strict=True)
    fast.save("net.nbt")
    for each in (fast, nbtune.load("net.nbt")):
        torch.testing.assert_close(each(x), model(x))
    fast.report.explore()
    profile, comparison = nbtune.profile(model, x), nbtune.compare(model, x, backends=["onnxruntime", "nbtune"])
    views = {"card": fast.report, "profile": profile, "comparison": comparison}
    return {"report": fast.report.to_dict()} | {name: [str(view), view._repr_html_()] for name, view in views.items()}


def training(model, x):
    import nbtune

    fast = nbtune.compile(model.train(), x, strict=True)
    gradients = [torch.autograd.grad(each(x).square().sum(), model[0].weight) for each in (fast, model)]
    torch.testing.assert_close(*gradients)
    return fast.report.to_dict()


def generated_kernels(model, x):
    import nbtune

    def attempt(**options):
        try:
            return nbtune.compile(torch.tanh, x, **options).report.to_dict()
        except nbtune.NbtuneError as error:
            return str(error)

    return {"interpreter": attempt(executor="interpreter"), "target": attempt(target="sm80")}


def magics(model, x):
    shell = InteractiveShell.instance(user_ns={"model": model, "x": x})
    cells = (
        "%load_ext nbtune",
        "%%compile --strict\nmodel(x)",
        "%profile model(x)",
        "%compare --backends nbtune model(x)",
    )
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        for cell in cells:
            shell.run_cell(cell).raise_error()
    torch.testing.assert_close(shell.user_ns["model_compiled"](x), model(x))
    return shown.getvalue()


def command_line(model, x):
    from nbtune.cli import main

    def run(*arguments):
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            try:
                main(arguments)
            except SystemExit as stop:
                return [stop.code, shown.getvalue()]

    tune = run("tune", f"{__file__}:make", "--trials", "2", "--freeze", "--config", "net.tuned.json")
    return {"tune": tune, "show": run("config", "show", "net.tuned.json")}


if __name__ == "__main__":
    stops = (tuning, backend, calls, training, generated_kernels, command_line, magics)
    seen = {stop.__name__: stop(*make()) for stop in stops}
    homes = {name: sys.modules[name].__path__[0] for name in ("nbtune", "notebook_ext", "autotune", "compiler")}
    print(json.dumps(seen | {"homes": homes}))
