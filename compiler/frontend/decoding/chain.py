"""A decoding step and its sampler as one CUDA graph. Apart, the GPU would wait for the copies between them."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from compiler.engine.inputs import default_modes
from compiler.frontend.decoding.replayed import Bound
from compiler.runtime.cuda_graph import CudaGraph, Workspace

Advance = Callable[[Tensor], list[Tensor]]
"""From a cursor to the next one, the logits, and the scores if the sampler gives them."""

_chains: WeakKeyDictionary[CudaGraph, WeakKeyDictionary[CudaGraph, _Chain]] = WeakKeyDictionary()
"""By the parts' own graphs, since a chain reads the same addresses and so is valid for as long as they are."""


def next_token(
    step: Bound, sample: Callable[..., tuple[Tensor, Tensor | None]], cursor: Tensor, dtype: torch.dtype, keep: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The next cursor, which lasts until the next call, and the scores. With `keep`, the logits too."""

    def advance(cursor: Tensor) -> list[Tensor]:
        cursor, scores = sample((logits := step(cursor)).to(dtype), cursor)
        return [cursor, logits, *([] if scores is None else [scores])]

    chain = _chain_for(step, sample, cursor) if isinstance(sample, Bound) else None
    cursor, logits, *scores = chain.run(advance, cursor, keep) if chain else advance(cursor)
    return cursor, next(iter(scores), None), logits if keep else None


def _chain_for(step: Bound, sample: Bound, cursor: Tensor) -> _Chain | None:
    first, second = step.cuda_graph, sample.cuda_graph
    if first is None or second is None:
        return None
    if first not in _chains:
        _chains[first] = WeakKeyDictionary()
    if second not in _chains[first]:
        _chains[first][second] = _Chain(cursor, first.workspace)
    return _chains[first][second]


class _Chain:
    def __init__(self, cursor: Tensor, workspace: Workspace) -> None:
        with default_modes(cursor.device):
            self._cursor = cursor.clone()
        self._workspace, self._is_possible = workspace, True
        self._graph: CudaGraph | None = None
        self._advance: list[Advance] = []  # Empty between runs, or it would keep the parts' graphs alive.

    def run(self, advance: Advance, cursor: Tensor, keep: bool) -> list[Tensor]:
        device = cursor.device
        with self._workspace.lock, default_modes(device):
            self._advance.append(advance)
            try:
                if not (graph := self._recorded()):
                    return advance(cursor)
                self._workspace.follow_last_stream(device)
                if cursor is not self._cursor:
                    self._cursor.copy_(cursor)
                logits, *scores = graph.replay()
                return [self._cursor, logits.clone() if keep else logits, *map(torch.clone, scores)]
            finally:
                self._advance.clear()

    def _recorded(self) -> CudaGraph | None:
        advance, cursor = self._advance, self._cursor

        def launch(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
            new, *rest = advance[0](cursor)
            cursor.copy_(new)
            return rest

        if self._is_possible and not (self._graph and self._graph.is_captured):
            try:
                # No rehearsal, which would write to the cache: the parts have had theirs.
                self._graph = CudaGraph(launch, cursor.device, self._workspace, warm_up=lambda block, side: [])
            except RuntimeError:  # Such as a lack of memory. The parts' own graphs still serve.
                self._graph, self._is_possible = None, False
        return self._graph
