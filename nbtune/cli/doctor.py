"""`nbtune doctor`: what is installed, what is missing and what that costs."""

import os
import platform
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal, NamedTuple

import typer

import nbtune
from compiler.build import has_triton
from compiler.support.errors import summarize
from compiler.support.paths import cache_dir, make_cache_dir
from compiler.support.units import counted
from nbtune.cli.output import columns, say

_SUPPORTED = {"torch": ((2, 11), (2, 14)), "triton": ((3, 6), (3, 8))}
_OPTIONAL = {
    "ipython": "the notebook magics",
    "ipywidgets": "report.explore()",
    "jupyterlab": "opening notebooks",
    "ray": "tuning on a cluster's GPUs",
    "torchvision": "the demo's ResNet-18",
}


class Finding(NamedTuple):
    status: Literal["ok", "note", "problem"]
    subject: str
    detail: str


def doctor() -> None:
    """Say what is installed and what is missing."""
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "packages": _packages,
        "GPU": _gpus,
        "C compiler": _c_compiler,
        "cache": _cache,
        "default config": _default_config,
    }
    findings = [Finding("ok", "nbtune", nbtune.__version__), Finding("ok", "Python", platform.python_version())]
    for subject, check in checks.items():
        try:
            findings.extend(check())
        except Exception as error:  # A broken installation can raise anything, and is what this command is for.
            findings.append(Finding("problem", subject, f"could not be checked: {summarize(error)}"))
    styles = {"ok": "", "note": "yellow", "problem": "red"}
    for finding, line in zip(findings, columns(findings), strict=True):
        say(line, styles[finding.status])
    problems = sum(finding.status == "problem" for finding in findings)
    say()
    say(f"{counted(problems, 'problem')} to fix." if problems else "No problems found.")
    raise typer.Exit(1 if problems else 0)


def _packages() -> Iterator[Finding]:
    for name in ("torch", "triton", "optuna"):
        yield _required(name)
    for name, use in _OPTIONAL.items():
        try:
            yield Finding("ok", name, metadata.version(name))
        except metadata.PackageNotFoundError:
            yield Finding("note", name, f"not installed, and needed only for {use}: pip install {name}")


def _required(name: str) -> Finding:
    try:
        version = str(import_module(name).__version__)
    except Exception as error:
        if not isinstance(error, ModuleNotFoundError) or error.name != name:
            return Finding("problem", name, f"does not import ({summarize(error)}). Install it again.")
        if name == "triton" and platform.system() != "Linux":
            return Finding("note", name, "not installed: it is made for Linux. Models run on ATen without it.")
        return Finding("problem", name, f"not installed: pip install {name}")
    if name in _SUPPORTED:
        oldest, newest = _SUPPORTED[name]
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if not oldest <= release <= newest:
            supported = "nbtune supports {}.{} to {}.{}".format(*oldest, *newest)
            return Finding("problem" if release < oldest else "note", name, f"{version}, but {supported}")
    return Finding("ok", name, version)


def _gpus() -> Iterator[Finding]:
    import torch

    from compiler.ir.device import describe

    if not torch.cuda.is_available():
        if not (torch.version.cuda or torch.version.hip):
            cause = "this build of torch has no GPU support"
        elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            cause = f"torch sees none, and CUDA_VISIBLE_DEVICES is {visible!r}"
        else:
            cause = "torch sees no GPU or no driver"
        yield Finding("note", "GPU", f"none ({cause}). Models run on ATen; generated kernels need a GPU.")
        return
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    for index in range(torch.cuda.device_count()):
        device = describe(torch.device("cuda", index))
        memory = torch.cuda.get_device_properties(index).total_memory / 2**30
        detail = f"{device.name}, {device.arch}, {memory:.0f} GiB, {runtime}"
        if 0 < device.capability < 75:
            yield Finding("note", f"GPU {index}", f"{detail}: older than sm75, the oldest that nbtune supports")
        else:
            yield Finding("ok", f"GPU {index}", detail)


def _c_compiler() -> Iterator[Finding]:
    import torch

    if not has_triton():
        return
    status: Literal["note", "problem"] = "problem" if torch.cuda.is_available() else "note"
    why = "Triton needs that to launch kernels on a GPU"
    chosen = os.environ.get("CC")
    if found := shutil.which(chosen) if chosen else shutil.which("gcc") or shutil.which("clang"):
        yield Finding("ok", "C compiler", found)
    else:
        cure = f"CC is {chosen!r}: correct it" if chosen else "install gcc or clang"
        yield Finding(status, "C compiler", f"not found, and {why}. To fix: {cure}.")
    # Debian's default scheme points into /usr/local, where the headers are not.
    if not any(Path(sysconfig.get_path("include", *scheme), "Python.h").exists() for scheme in ((), ("posix_prefix",))):
        yield Finding(status, "Python.h", f"not found, and {why}. Install Python's development package.")


def _cache() -> Iterator[Finding]:
    folder = cache_dir()
    try:
        with tempfile.TemporaryFile(dir=make_cache_dir(), buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        yield Finding("problem", "cache", f"cannot write in {folder} ({error.strerror}). Set NBTUNE_CACHE_DIR.")
    else:
        yield Finding("ok", "cache", f"{folder}, {shutil.disk_usage(folder).free / 2**30:.1f} GiB free")


def _default_config() -> Iterator[Finding]:
    from autotune.config import ConfigError, default_path
    from autotune.config.reader import read_config
    from nbtune.cli.config_views import summary

    path = default_path()
    try:
        contents = summary(read_config(path)) if path.exists() else "nothing tuned yet"
    except ConfigError as error:
        yield Finding("problem", "default config", str(error))
    else:
        yield Finding("ok", "default config", f"{path}: {contents}")
