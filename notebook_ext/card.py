"""The report as static HTML that needs no kernel, script or network."""

import json
from collections.abc import Sequence

from markupsafe import Markup

from autotune.report.precision import PrecisionReport
from autotune.report.report import KernelReport, Report, notable
from compiler.ir.options import OPTIONS
from notebook_ext.highlighting import kernel_source
from notebook_ext.rendering import render, render_document

# A large model's card stays small enough to save and share. `report.to_dict()` has the rest.
_MOST_BYTES = 900_000
_MOST_ROWS = 100
_MOST_CHARTS = 4
_SOURCE_A_ROW = 3_000


def card_bundle(report: Report) -> dict[str, str]:
    return {"text/html": render_card(report), "text/plain": repr(report)}


def name_bundle(name: str) -> dict[str, str]:
    return {"text/html": render("name", name=name), "text/plain": f"The compiled model is {name}."}


def render_card(report: Report) -> str:
    rows = _MOST_ROWS
    while len(json.dumps(html := _render(report, rows))) > _MOST_BYTES and rows > 1:  # As a notebook stores it.
        rows //= 2
    return html


def render_page(report: Report) -> str:
    return render_document(f"{report.model}: nbtune report", render_card(report))


def _render(report: Report, most_rows: int) -> str:
    kernels = report.kernels[:most_rows]
    rows = list(zip(kernels, _sources(kernels, most_rows * _SOURCE_A_ROW), strict=True))
    events = notable(report.events)
    shown = {"kernels": rows, "events": events, "precision": _precision(report)}
    return render("card", report=report, **shown, most_rows=most_rows, options=OPTIONS)


def _precision(report: Report) -> list[tuple[PrecisionReport, str]]:
    if not (graphs := report.precision[:_MOST_CHARTS]):
        return []
    from notebook_ext.tradeoff import tradeoff_chart  # Matplotlib takes most of a second to import.

    return [(each, tradeoff_chart(each)) for each in graphs]


def _sources(kernels: Sequence[KernelReport], room: int) -> list[Markup | None]:
    sources: list[Markup | None] = []
    for kernel in kernels:
        source = kernel_source(kernel.source) if 0 < len(kernel.source) <= room else None
        room -= len(source or "")
        sources.append(source)
    return sources
