"""The manual's pages, taken apart into code blocks and sections."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PACKAGES = ("nbtune", "notebook_ext", "autotune", "compiler")
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str

    @property
    def file(self):
        """A block that begins with `# NAME.py` is that file's text."""
        match = re.match(r"# (\S+\.py)\n", self.code)
        return match and match[1]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return [Block(*match) for match in _FENCE.findall(text_of(page))]


def prose(page):
    return _FENCE.sub("", text_of(page))


def sections(page):
    """The prose under each heading, up to the next of any level."""
    _, *parts = re.split(r"^#+ (.*)$", prose(page), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))
