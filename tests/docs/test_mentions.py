"""What the pages link to, name and quote exists."""

import ast
import json
import re

import pytest
from safetensors import safe_open

from tests.docs.pages import PACKAGES, PAGES, ROOT, prose, row_heads, sections, text_of


def anchors(path):
    headings = sections(path.relative_to(ROOT))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield ((ROOT / page).parent / name).resolve() if name else ROOT / page, anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {path for path, _ in links("README.md")}


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_modules_and_make_targets_exist(page):
    text, folders = text_of(page), "|".join([*PACKAGES, "tests", "benchmarks", "docs", "notebooks"])
    paths = re.findall(rf"[`=\s]((?:{folders})/[\w./-]*)", prose(page))
    paths += [name.replace(".", "/") for name in re.findall(rf"python -m ((?:{folders})[\w.]*)", text)]
    assert not [path for path in paths if not (ROOT / path).exists() and not (ROOT / f"{path}.py").exists()]
    for target in re.findall(r"(?:^|`)make (\w+)", text, flags=re.MULTILINE):
        assert f"\n{target}:" in text_of("Makefile")


def test_the_architectures_short_paths_exist():
    paths = re.findall(r"`(\w[\w/]*(?:/|\.py))`", prose("docs/architecture.md"))
    assert paths and not [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "compiler" / path).exists()
    ]


def strings_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_the_quoted_messages_are_the_codes():
    strings = [text for package in PACKAGES for path in (ROOT / package).rglob("*.py") for text in strings_in(path)]
    quoted = row_heads(prose("docs/troubleshooting.md"))
    assert quoted and not [message for message in quoted if not any(message in text for text in strings)]


def test_the_saved_format_has_the_documented_fields():
    with safe_open(ROOT / "tests" / "compiler" / "saved" / "format-2.nbt", "pt") as file:
        metadata = file.metadata()
    fields = {*metadata, *json.loads(metadata["nbtune_model"])}
    assert set(row_heads(sections("docs/saved-models.md")["The format"])) == fields
