"""One model on several backends, side by side."""

from autotune.comparing.api import compare
from autotune.comparing.results import Row, Standings

__all__ = ["Row", "Standings", "compare"]
