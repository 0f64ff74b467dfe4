"""Charts that survive an untrusted notebook, which drops inline SVG but keeps an image."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

ACCENT, MUTED = "#2b87d8", "#9aa0a6"
_INK = "#7d8389"  # An image inherits no theme, and this grey reads on light and dark alike.
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # Labels hold users' text.
}


@contextmanager
def chart(width: float, height: float) -> Iterator[Figure]:
    """A figure of so many inches, free of the user's own style. Call `data_uri` within it."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        yield Figure(figsize=(width, height), layout="constrained")


def data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
