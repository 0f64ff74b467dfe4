"""A file's graph as a module that can be called as the model was."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from compiler.saved.arguments import Signature
from compiler.saved.contents import Contents
from compiler.saved.report import LoadReport
from compiler.saved.runner import FileRunner
from compiler.saved.values import builder


class LoadedModel(nn.Module):
    """For inference, with the weights and the kind of call that were saved."""

    def __init__(self, contents: Contents, runner: FileRunner, device: torch.device, report: LoadReport) -> None:
        super().__init__()
        types = [contents.graph.inputs[place].type for place in contents.places("argument")]
        self._signature = Signature(contents.positional, contents.arguments, types, device)
        self._runner, self._build_result = runner, builder(contents.result, len(contents.results))
        self.device, self.report, self.training = device, report, False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.tensors_of(args, kwargs)
        with torch.no_grad():
            return self._build_result(self._runner(tensors))

    def __repr__(self) -> str:
        return f"<loaded {self.report.model}{self._signature} on {self.device}>"
