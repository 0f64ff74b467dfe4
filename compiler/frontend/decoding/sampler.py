"""From logits to the next token, with no wait for the device. Settings are buffers, so a new value compiles nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from compiler.frontend.decoding.cursor import EMITTED, FINISHED, GOING, INVALID, OFFSET, STATE, TOKEN


class _Settings(nn.Module):
    def __init__(self, **values: Any) -> None:
        super().__init__()
        for name, value in values.items():
            dtype = torch.float32 if isinstance(value, float) else None
            self.register_buffer(name, None if value is None else torch.as_tensor(value, dtype=dtype))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Stage(_Settings):
    """Changes the scores of a sequence that has `length` tokens so far."""

    count: int | None = None

    def remember(self, tokens: Tensor) -> None:
        """Told each token that is emitted."""


class Ban(Stage):
    def __init__(self, tokens: Tensor, start: int = 0, stop: int = 1 << 62) -> None:
        super().__init__(tokens=tokens, start=start, stop=stop)

    def forward(self, scores: Tensor, length: Tensor) -> Tensor:
        return scores.masked_fill(self.tokens & (self.start <= length) & (length < self.stop), -math.inf)


class Force(Stage):
    def __init__(self, tokens: Tensor, at: int) -> None:
        super().__init__(tokens=tokens, at=at)

    def forward(self, scores: Tensor, length: Tensor) -> Tensor:
        return torch.where(length == self.at, torch.where(self.tokens, 0.0, -math.inf), scores)


class RepetitionPenalty(Stage):
    def __init__(self, penalty: float, seen: Tensor) -> None:
        super().__init__(penalty=penalty, seen=seen)

    def forward(self, scores: Tensor, length: Tensor) -> Tensor:
        return torch.where(self.seen, torch.where(scores < 0, scores * self.penalty, scores / self.penalty), scores)

    def remember(self, tokens: Tensor) -> None:
        self.seen.scatter_(1, tokens[:, None], True)


class Temperature(Stage):
    def __init__(self, temperature: float) -> None:
        super().__init__(temperature=temperature)

    def forward(self, scores: Tensor, length: Tensor) -> Tensor:
        return scores / self.temperature


class Top(Stage):
    """Top-k and then top-p, either of which may be None. Together they need no sort of the vocabulary."""

    def __init__(self, count: int | None, mass: float | None) -> None:
        super().__init__(mass=mass)
        self.count = count

    def forward(self, scores: Tensor, length: Tensor) -> Tensor:
        leaders = scores.sort(descending=True).values if self.count is None else scores.topk(self.count).values
        scores = scores.masked_fill(scores < leaders[:, -1:], -math.inf)
        if self.mass is None:
            return scores
        total = (scores - leaders[:, :1]).exp().sum(-1, keepdim=True)
        shares = (leaders - leaders[:, :1]).exp() / total
        least = torch.where(shares.cumsum(-1) - shares < self.mass, leaders, leaders[:, :1]).amin(-1, keepdim=True)
        # 16-bit logits often tie at the edge. Of those, a stable sort keeps the last tokens that the mass has room for.
        above = shares.masked_fill(leaders <= least, 0).sum(-1, keepdim=True)
        ties = (scores == least).cumsum(-1, dtype=torch.int32)
        later = ties[:, -1:] - ties
        has_room = (later == 0) | (above + later * (least - leaders[:, :1]).exp() / total < self.mass)
        return scores.masked_fill((scores < least) | ((scores == least) & ~has_room), -math.inf)


class MinP(Stage):
    def __init__(self, share: float) -> None:
        super().__init__(share=share)

    def forward(self, scores: Tensor, length: Tensor) -> Tensor:
        return scores.masked_fill((scores - scores.amax(-1, keepdim=True)).exp() < self.share, -math.inf)


class Sampler(_Settings):
    """`ends` marks the tokens that finish a row, and `padding` has what each row emits from then on.

    Its first cursor has the offset -1, and stands for a sequence of `length` tokens.
    """

    def __init__(
        self, stages: Sequence[Stage], ends: Tensor, padding: Tensor, length: int, draws: bool, gives_scores: bool
    ) -> None:
        noise = padding.new_ones((len(padding), len(ends)), dtype=torch.float32) if draws else None
        super().__init__(ends=ends, padding=padding, start=length + 1, noise=noise)
        self.stages: Any = nn.ModuleList(stages)
        self.gives_scores = gives_scores
        self.to(ends.device)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for samplers that differ only in their buffers' values."""
        buffers = tuple((name, each.shape, each.device) for name, each in self.named_buffers())
        return tuple((type(stage), stage.count) for stage in self.stages), buffers, self.gives_scores

    def draw(self, batch: int) -> None:
        """Before each call. These are the numbers that `torch.multinomial` would draw."""
        if self.noise is not None:
            self.noise[:batch].exponential_()

    def forward(self, logits: Tensor, cursor: Tensor) -> tuple[Tensor, Tensor | None]:
        scores = logits.float()
        for stage in self.stages:
            scores = stage(scores, self.start + cursor[OFFSET, 0])
        chosen, goes_on = scores.argmax(-1), cursor[STATE] == GOING
        state = torch.full_like(chosen, GOING)
        if self.noise is not None:
            peak = scores.amax(-1)
            chosen = ((scores - peak[:, None]).exp() / self.noise).argmax(-1)
            state = torch.where(peak.isfinite(), state, INVALID)
        emitted = torch.where(goes_on, chosen, self.padding)
        state = torch.where(goes_on & ~(self.ends[chosen] & (state == GOING)), state, FINISHED)
        for stage in self.stages:
            stage.remember(torch.where(goes_on, chosen, self.padding.clamp(0, len(self.ends) - 1)))
        # Once all rows have finished, the steps that are still queued repeat the last one, and so change nothing.
        moves = (state == GOING).any()
        rows = {TOKEN: torch.where(moves, emitted, cursor[TOKEN]), OFFSET: cursor[OFFSET] + moves}
        rows |= {EMITTED: emitted, STATE: state}
        return torch.stack([rows[row] for row in range(4)]), scores.clone() if self.gives_scores else None
