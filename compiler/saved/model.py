"""A file's graph as a module that can be called as the model was."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol, SupportsIndex

import torch
from torch import nn

from compiler.saved.arguments import Signature
from compiler.saved.checked_runner import CheckedRunner
from compiler.saved.contents import Contents
from compiler.saved.report import LoadReport
from compiler.saved.values import builder
from compiler.support.errors import UsageError


class Calls(Protocol):
    signature: Signature
    report: LoadReport

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class OneSize:
    """The calls of a model that was saved for its example's shapes."""

    def __init__(self, contents: Contents, runner: CheckedRunner, device: torch.device) -> None:
        types = [contents.graph.inputs[place].type for place in contents.places("argument")]
        self.signature, self.report = Signature(contents.positional, contents.arguments, types, device), runner.report
        self._runner, self._build_result = runner, builder(contents.result, len(contents.results))

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors, matched = self.signature.match(args, kwargs)
        with torch.no_grad():
            matched.update(enumerate(self._runner(tensors)))
        return self._build_result(matched)


class LoadedModel(nn.Module):
    """For inference, with the weights and the kind of call that were saved."""

    def __init__(self, calls: Calls, device: torch.device) -> None:
        super().__init__()
        self._calls, self.device, self.report, self.training = calls, device, calls.report, False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._calls(args, kwargs)
        self.report.calls["compiled"] += 1
        return result

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise UsageError("A loaded model cannot be copied or pickled. Call nbtune.load on its file again.")

    def __repr__(self) -> str:
        return f"<loaded {self.report.model}{self._calls.signature} on {self.device}>"
