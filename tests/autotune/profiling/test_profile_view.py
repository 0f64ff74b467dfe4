import dataclasses
import errno
import os
import re

import pytest
import torch
from torch import nn

import nbtune
from tests.autotune.profiling.samples import Net
from tests.notebook_ext.pages import Page

pytest.importorskip("IPython")

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def profile():
    return nbtune.profile(Net().eval(), torch.randn(16, 32))


def test_the_saved_page_needs_no_network_and_no_style_sheet(profile, tmp_path):
    profile.save(tmp_path / "profile.html")
    html = (tmp_path / "profile.html").read_text(encoding="utf-8")
    page = Page(html)
    assert html.startswith("<!DOCTYPE html>") and not re.search("https?:|<script", html)
    for words in ("launch-bound", "samples.py", "        hidden = self.up(normed)", "LayerNorm", "aten::linear"):
        assert words in page.text
    assert [attrs["src"][:19] for _, attrs in page.tags if "src" in attrs] == ["data:image/svg+xml;"]
    assert any("background-color:rgba(240" in attrs.get("style", "") for _, attrs in page.tags)
    with pytest.raises(nbtune.NbtuneError, match="export_trace"):
        profile.save(tmp_path / "profile.json")


@pytest.mark.parametrize("method", ["save", "export_trace"])
def test_a_failed_save_leaves_the_old_file(profile, tmp_path, monkeypatch, method):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "old.html"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    for target, words in ((path, "No space left"), (None, "name of a file")):
        with pytest.raises(nbtune.NbtuneError, match=words):
            getattr(profile, method)(target)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_any_console_can_print_the_text(profile):
    brief = dataclasses.replace(profile, ms=0.25)
    assert "250 us" in repr(brief) and repr(brief).isascii()
    assert "250\N{NO-BREAK SPACE}µs" in brief._repr_html_()


def test_names_and_source_stay_text():
    layer = type(MARKUP, (nn.ReLU,), {})()
    holder = nn.ModuleDict({MARKUP: layer})

    def model(x):
        return holder["<img src=x onerror=alert(1)>"](x)

    model.__name__ = MARKUP
    profile = nbtune.profile(model, torch.ones(4))
    profile.kernels[0].kernel = profile.kernels[0].op = f'">{MARKUP}'
    page = Page(profile._repr_html_())
    assert page.text.count(MARKUP) >= 5
    assert "onerror" not in page.names


def test_two_thousand_kernels_stay_under_a_megabyte(profile):
    def many(row, **names):
        return [dataclasses.replace(row, **{key: make(i) for key, make in names.items()}) for i in range(2000)]

    kernels = many(profile.roofline[0], kernel=lambda i: f"kernel_{i}" * 200, bound=lambda i: "memory")
    large = dataclasses.replace(
        profile,
        kernels=kernels,
        roofline=kernels,
        modules=[profile.modules[0], *many(profile.modules[1], module=lambda i: f"layer{i}")],
        lines=many(profile.lines[0], file=lambda i: "net.py", line=lambda i: 3 * i + 1),
        sources={"net.py": ["x = f(1, 'a') + " * 100] * 6000},
    )
    compiled = dataclasses.replace(large, compiled=True, eager=large)
    html = compiled._repr_html_()
    assert len(html.encode()) < 500_000 and len(repr(compiled)) < 5000
    assert "and 1975 more" in html and "Eager" in html
