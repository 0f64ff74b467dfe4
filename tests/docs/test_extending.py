"""The architecture page's new op, fusion and anchor, applied to a copy of the source."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.docs.pages import PACKAGES, ROOT, blocks

BLOCKS = blocks("docs/architecture.md")
HELPER, *CHECKS = (block.code for block in BLOCKS if block.language == "python" and not block.file)


def apply_diff(diff, root):
    _, *parts = re.split(r"^--- (\S+)\n", diff, flags=re.MULTILINE)
    for name, hunk in zip(parts[::2], parts[1::2], strict=True):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        source = (root / name).read_text(encoding="utf-8")
        assert source.count(f"\n{old}") == 1, f"{name} no longer has, just once: {old}"
        (root / name).write_text(source.replace(f"\n{old}", f"\n{new}"), encoding="utf-8")


def test_with_the_changes_every_check_passes(tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    for block in BLOCKS:
        if block.language == "diff":
            apply_diff(block.code, tmp_path)
        elif block.file:
            (tmp_path / block.file).write_text(block.code, encoding="utf-8")
    (tmp_path / "checks.py").write_text("\n".join([HELPER, *CHECKS]), encoding="utf-8")
    environment = os.environ | {"NBTUNE_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "checks.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("check", CHECKS, ids=["op", "fusion", "anchor"])
def test_without_them_each_check_fails(check):
    with pytest.raises(AssertionError):
        exec(f"{HELPER}\n{check}", {"__name__": "checks"})
