"""The whole model against eager."""

from __future__ import annotations

import dataclasses
import gc
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiler.accuracy import Verdict, judge, reference_dtype
from compiler.capture.structure import containers_in, flatten, tensors_in
from compiler.errors import summarize
from compiler.module.example import Example
from compiler.module.reachable import Reachable
from compiler.module.rehearsal import Rehearsal
from compiler.reference import Upcasting

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_MAX_WRITTEN_BYTES = 128 << 20  # Larger caches are left to each program's own check, to spare three copies.


class Baseline:
    """What eager does with an example. Making one raises whatever the model raises."""

    def __init__(self, forward: Callable[..., Any], example: Example) -> None:
        self._eagerly: Call = lambda args, kwargs: forward(*args, **kwargs)
        self._example = example
        self.obstacle: str | None = None
        """Why nothing compiled could be checked."""
        self.rehearsal = rehearsal = Rehearsal(forward, example.args, example.kwargs)
        with rehearsal.run():
            with rehearsal.journal:
                result = self._call(self._eagerly)
            self._eager = self._answers(result)
            self.lasting = {id(tensor) for tensor in Reachable(forward).tensors if tensor in rehearsal.reachable}
            """The model's tensors that a call does not replace."""
        self.changes = rehearsal.changes
        self.has_python_effects = rehearsal.had_python_effects
        self.returns_old_objects = any(container in rehearsal.reachable for container in containers_in(result))
        self.result_structure = flatten(result)[0]
        self._reference: list[Tensor] | None = None
        self.caveat: str | None = None
        """Why the check is looser than usual."""

    def compute_reference(self) -> None:
        dtype = reference_dtype(list(self.rehearsal.journal.dtypes))
        _release_cached_memory()
        try:
            with self.rehearsal.run(), Upcasting(dtype) as upcasting:
                reference = self._answers(self._call(self._eagerly), upcasting)
        except Exception as error:
            problem = "there was too little memory" if isinstance(error, torch.OutOfMemoryError) else summarize(error)
        else:
            self._reference = reference if len(reference) == len(self._eager) else None
            problem = "it gave another number of outputs"
        if self._reference is None:
            gc.collect()  # The error's traceback may hold the tensors of the run that failed.
            self.caveat = (
                f"The whole model was compared with eager alone, and loosely: it did not run in {dtype} ({problem})."
            )
        _release_cached_memory()

    def run(self, compiled: Call) -> list[Tensor]:
        with self.rehearsal.run(silent=False):
            return self._answers(self._call(compiled))

    def judge(self, ours: list[Tensor]) -> Verdict:
        if self._reference is not None:
            return self._judge(ours, self._reference)
        # Eager's own error is unknown, so only a gross difference tells anything.
        verdict = self._judge(ours, self._eager)
        dtypes = {dtype for dtype in self.rehearsal.journal.dtypes if dtype.is_floating_point} | {torch.float16}
        is_close = verdict.error <= math.sqrt(max(torch.finfo(dtype).eps for dtype in dtypes))
        return dataclasses.replace(verdict, problem=None) if is_close else verdict

    def _judge(self, ours: list[Tensor], reference: list[Tensor]) -> Verdict:
        return judge(ours, self._eager, reference)

    def _call(self, function: Call) -> Any:
        return function(self._example.args, self._example.kwargs)

    def _answers(self, result: Any, upcasting: Upcasting | None = None) -> list[Tensor]:
        """The outputs, and what was written to inputs and buffers. `upcasting` is given for the reference's run."""
        written = [tensor for tensor, _ in self.rehearsal.journal.saved.values()]
        outputs = [_comparable(tensor) for tensor in tensors_in(result)]
        if not written:
            return outputs
        if sum(tensor.nbytes for tensor in written) > _MAX_WRITTEN_BYTES:
            written = []
        return [tensor.clone() for tensor in outputs + written]  # Before the rehearsal undoes the writes.


def _comparable(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _release_cached_memory() -> None:
    """The next run's tensors have other sizes, and would be reserved on top of the cached blocks."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
