"""The files, headings and commands that the pages point to exist."""

import re

import pytest

from tests.docs.pages import PACKAGES, PAGES, ROOT, prose, sections, text_of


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


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_modules_and_make_targets_exist(page):
    text, folders = text_of(page), "|".join([*PACKAGES, "tests", "benchmarks", "docs", "notebooks"])
    paths = re.findall(rf"[`=\s]((?:{folders})/[\w./-]*)", prose(page))
    paths += [name.replace(".", "/") for name in re.findall(rf"python -m ((?:{folders})[\w.]*)", text)]
    assert not [path for path in paths if not (ROOT / path).exists() and not (ROOT / f"{path}.py").exists()]
    for target in re.findall(r"(?:^|`)make (\w+)", text, flags=re.MULTILINE):
        assert f"\n{target}:" in text_of("Makefile")
