"""Finds the arguments that Dynamo guards the sizes of. A loaded model has no Dynamo to check them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._dynamo.exc import ObservedException, TorchRuntimeError

from compiler.frontend.dynamo.rules_private import Rules


class WatchingRules(Rules):
    """Keeps the fake tensor of each argument that the trace looks at, even if only to branch on its size."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__(traces_numpy=True, fast_paths=False)
        self._positions = {id(each): position for position, each in enumerate(given)}
        self.fakes: dict[int, Tensor] = {}

    def wrap(self, original: Callable[..., Any], builder: Any, value: Any) -> Any:
        variable = super().wrap(original, builder, value)
        if id(value) in self._positions:
            self.fakes[self._positions[id(value)]] = variable.as_proxy().node.meta["example_value"]
        return variable

    @property
    def met_models_error(self) -> bool:
        """Whether the trace ended because the model itself raises for these sizes."""
        error: BaseException | None = self.trace.error
        while error is not None and not isinstance(error, TorchRuntimeError | ObservedException):
            error = error.__cause__ or error.__context__
        return error is not None
