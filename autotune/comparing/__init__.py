"""One model on several backends, side by side.

`api` holds the call as a `subject`, and `backends` finds each named one, most of them in `torch_compile` and
`onnx_runtime`. Each gives a `contender`, of which `measuring` makes one row of the `results`.
"""

from autotune.comparing.api import compare
from autotune.comparing.results import Row, Standings

__all__ = ["Row", "Standings", "compare"]
