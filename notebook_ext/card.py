"""The report as static HTML that needs no kernel, script or network."""

from markupsafe import Markup

from autotune.report import KernelReport, Report
from notebook_ext.rendering import highlight, render

# A large model's card stays small enough to save and share. `report.to_dict()` has the rest.
_MOST_ROWS = 100
_MOST_SOURCE = 300_000


def card_bundle(report: Report, name: str) -> dict[str, str]:
    """The card and its plain-text twin, saying which variable holds the compiled model."""
    return {"text/html": render_card(report, name), "text/plain": f"{report!r}\nThe compiled model is {name}."}


def render_card(report: Report, name: str = "") -> str:
    kernels = sorted(report.kernels, key=lambda kernel: -kernel.count * (kernel.time_us or 0))[:_MOST_ROWS]
    rows = list(zip(kernels, _sources(kernels), strict=True))
    return render("card", report=report, kernels=rows, most_rows=_MOST_ROWS, name=name)


def _sources(kernels: list[KernelReport]) -> list[Markup | None]:
    room = _MOST_SOURCE
    sources: list[Markup | None] = []
    for kernel in kernels:
        source = highlight(kernel.source) if 0 < len(kernel.source) <= room else None
        room -= len(source or "")
        sources.append(source)
    return sources
