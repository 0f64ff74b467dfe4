"""Builds nbtune from a clean copy of the checkout, and installs it where only its declared dependencies are."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PACKAGES = ("nbtune", "notebook_ext", "autotune", "compiler")
# An older setuptools cannot make a wheel by itself, and pip then fetches another.
OFFLINE = ["--no-build-isolation"] if Version(metadata.version("setuptools")) >= Version("70.1") else []


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments, cwd):
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir", *arguments, "--no-deps", cwd=cwd)


def commit_copy(folder):
    """A new repository with what git does not ignore of the checkout, whether or not that is committed."""
    git = ["git", "--git-dir", folder / ".git"]
    run("git", "init", folder, cwd=ROOT)
    run(*git, "--work-tree", ROOT, "add", "pyproject.toml", "README.md", "tests", "benchmarks", *PACKAGES, cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-nm", "Copy", cwd=folder)
    run(*git, "checkout", ".", cwd=folder)


def build_wheel(source, folder):
    """By way of the source distribution, so that both are tested."""
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})", cwd=source)
    pip("wheel", *OFFLINE, *folder.glob("*.tar.gz"), cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


class Environment:
    """A new virtual environment. The dependencies are links to those of the running one, which saves gigabytes."""

    def __init__(self, folder, without=()):
        venv.create(folder / "venv", symlinks=True)
        self._programs, self.folder = folder / "venv" / "bin", folder
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "venv")}))
        for distribution in _dependencies(without):
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / name).is_symlink():
                    (self.packages / name).symlink_to(distribution.locate_file(name))

    def install(self, source):
        pip("--python", self._programs / "python", "install", *OFFLINE, source, cwd=self.folder)

    def run(self, program, *arguments):
        return run(self._programs / program, *arguments, cwd=self.folder)


def _dependencies(without):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    waiting, seen = [(text, "") for text in declared], set()
    while waiting:
        text, extra = item = waiting.pop()
        wanted = Requirement(text)
        applies = wanted.marker is None or wanted.marker.evaluate({"extra": extra})
        if applies and item not in seen and wanted.name not in without:
            seen.add(item)
            yield (distribution := metadata.distribution(wanted.name))
            waiting += [(text, extra) for text in distribution.requires or () for extra in ("", *wanted.extras)]
