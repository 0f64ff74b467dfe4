"""A file's graph as a module that can be called as the model was."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from compiler.saved.arguments import Signature
from compiler.saved.checked_runner import CheckedRunner
from compiler.saved.contents import Contents
from compiler.saved.values import builder


class LoadedModel(nn.Module):
    """For inference, with the weights and the kind of call that were saved."""

    def __init__(self, contents: Contents, runner: CheckedRunner, device: torch.device) -> None:
        super().__init__()
        types = [contents.graph.inputs[place].type for place in contents.places("argument")]
        self._signature = Signature(contents.positional, contents.arguments, types, device)
        self._runner, self._build_result = runner, builder(contents.result, len(contents.results))
        self.device, self.report, self.training = device, runner.report, False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors, matched = self._signature.match(args, kwargs)
        with torch.no_grad():
            matched.update(enumerate(self._runner(tensors)))
        return self._build_result(matched)

    def __repr__(self) -> str:
        return f"<loaded {self.report.model}{self._signature} on {self.device}>"
