"""The call that every backend makes, and what eager answers to it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from autotune.measure.timing import Call
from compiler.engine.settings import Settings
from compiler.frontend import compile_model, controller_of
from compiler.frontend.example import Example
from compiler.frontend.reachable import Reachable
from compiler.frontend.repeats import Repeats
from compiler.frontend.validation import check_ready, rejection
from compiler.ir.device import main_device
from compiler.support.autocast import current_autocast
from compiler.support.errors import UsageError
from compiler.support.structure import tensors_in
from compiler.verify.accuracy import Verdict
from compiler.verify.baseline import Baseline, Trial


class Subject:
    """Its model and arguments are private copies, as far as a call changes them. Run them within `protected()`."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], repeat: bool = False) -> None:
        model = controller_of(compile_model(model, Settings())).model  # Checked, and rid of any compiler.
        self.name: str = getattr(model, "__name__", type(model).__name__)
        reachable = Reachable(model)
        check_ready(reachable, (args, kwargs))
        tensors = [*reachable.tensors, *tensors_in((args, kwargs))]
        kinds = {tensor.device.type for tensor in tensors}
        if others := kinds - {"cpu", "cuda", "meta"}:  # Offloaded weights wait on the meta device.
            raise UsageError(f"compare runs on CUDA and the CPU only, not on {min(others)}. Move the model and inputs.")
        example = Example(args, kwargs, trains=False)
        with torch.no_grad():
            self._repeats = repeats = Repeats((model, example.args, example.kwargs))
        if repeats.error:
            raise rejection(repeats.error, reachable, (args, kwargs)) from repeats.error
        if repeats.obstacle and not repeat:
            raise UsageError(
                f"compare would call the model thousands of times, and {repeats.obstacle}.\n"
                "If that does no harm, pass repeat=True, or --repeat to %compare."
            )
        self.model, self.args, self.kwargs = repeats.copy.function, repeats.copy.args, repeats.copy.kwargs
        self._start = [each.clone() for each in repeats.copy.written]
        dtypes = {tensor.dtype for tensor in tensors} | {dtype for dtype in current_autocast() if dtype}
        with uncompiled():
            try:
                self._baseline = Baseline(functools.partial(self._answers, self.model), Trial((), (), ()), dtypes)
            except Exception as error:
                raise rejection(error, reachable, (args, kwargs)) from error
            self._baseline.compute_reference()
        self.is_random, self.caveat = self._baseline.draws, self._baseline.caveat
        self.is_training = any(root.training for root in reachable.roots)
        self.device = main_device(tensors)

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        with self._repeats.running(), torch.no_grad():
            yield

    def repeatable(self, model: Callable[..., Any]) -> Call:
        return self._repeats.copy.rewinding(functools.partial(model, *self.args, **self.kwargs))

    def judge(self, model: Callable[..., Any]) -> Verdict:
        """Call `model` and check its answer at once, since a CUDA graph's next call overwrites its outputs."""
        return self._baseline.judge(self._baseline.run(lambda tensors: self._answers(model)))

    def _answers(self, model: Callable[..., Any]) -> Sequence[Tensor]:
        written = self._repeats.copy.written
        for tensor, start in zip(written, self._start, strict=True):
            tensor.data.copy_(start)
        with self.protected():
            answers = [*map(_comparable, tensors_in(model(*self.args, **self.kwargs))), *written]
            return [each.clone() for each in answers] if written else answers


def _comparable(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def uncompiled() -> AbstractContextManager[Any]:
    """Context manager that runs eagerly even those parts of the model that have been through `torch.compile`."""
    return torch.compiler.set_stance("force_eager")
