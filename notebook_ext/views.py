"""Gives reports their card and searches their live display, importing neither until a notebook asks."""

import sys
from contextlib import AbstractContextManager

from autotune import progress
from autotune.report import Report
from autotune.views import offer_views

_VIEWS = {
    "comparison": "notebook_ext.comparing.view:render_comparison",
    "profile": "notebook_ext.profiling.view:render_profile",
}


def attach_views() -> None:
    Report.html_view = _card
    offer_views(_VIEWS)
    progress.offer_view(_live_display)


def _card(report: Report) -> str:
    from notebook_ext.card import render_card

    return render_card(report)


def _live_display() -> AbstractContextManager[progress.Listener] | None:
    if "IPython" not in sys.modules:
        return None
    from notebook_ext.live import LiveDisplay, in_notebook

    return LiveDisplay() if in_notebook() else None
