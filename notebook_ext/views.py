"""Gives results their views and searches their live display, importing none until a notebook asks."""

import sys
from contextlib import AbstractContextManager

from autotune.report import progress
from autotune.report.views import offer_views

_VIEWS = {
    "card": "notebook_ext.card:render_card",
    "comparison": "notebook_ext.comparing.view:render_comparison",
    "explorer": "notebook_ext.exploring.widget:ExplorerWidget",
    "page": "notebook_ext.card:render_page",
    "profile": "notebook_ext.profiling.view:render_profile",
    "progress": "notebook_ext.views:live_display",
}


def attach_views() -> None:
    offer_views(_VIEWS)


def live_display() -> AbstractContextManager[progress.Listener] | None:
    if "IPython" not in sys.modules:
        return None
    from notebook_ext.live import LiveDisplay, in_notebook

    return LiveDisplay() if in_notebook() else None
