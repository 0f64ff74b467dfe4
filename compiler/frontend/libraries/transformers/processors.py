"""transformers' logits processors and stopping criteria, as a sampler that needs no host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import generation as theirs

from compiler.frontend.decoding.sampler import Ban, Force, MinP, RepetitionPenalty, Sampler, Stage, Temperature, Top

_TRUNCATIONS = (theirs.TopKLogitsWarper, theirs.TopPLogitsWarper, theirs.MinPLogitsWarper)
_KNOWN = (
    *_TRUNCATIONS,
    theirs.TemperatureLogitsWarper,
    theirs.RepetitionPenaltyLogitsProcessor,
    theirs.MinLengthLogitsProcessor,
    theirs.MinNewTokensLengthLogitsProcessor,
    theirs.SuppressTokensLogitsProcessor,
    theirs.SuppressTokensAtBeginLogitsProcessor,
    theirs.ForcedBOSTokenLogitsProcessor,
    theirs.ForcedEOSTokenLogitsProcessor,
    theirs.MaxLengthCriteria,
    theirs.EosTokenCriteria,
)


def first_for_host(parts: Sequence[Any], length: int) -> Any:
    """The first processor or criterion that no sampler stands for, if there is one."""

    def is_known(part: Any) -> bool:
        if type(part) not in _KNOWN or (hasattr(part, "penalty") and _ignored(part).max() > length):
            return False
        return not isinstance(part, _TRUNCATIONS) or (part.filter_value == -math.inf and _keeps_one(part))

    return next((part for part in parts if not is_known(part)), None)


def _ignored(penalty: Any) -> Tensor:
    """How many first tokens do not count, for all rows or for each."""
    return torch.as_tensor(0 if penalty.prompt_ignore_length is None else penalty.prompt_ignore_length).reshape(-1, 1)


def _keeps_one(truncation: Any) -> bool:
    return isinstance(truncation, theirs.TopKLogitsWarper) or truncation.min_tokens_to_keep == 1


def sampler_for(
    processors: Sequence[Any], criteria: Sequence[Any], config: Any, prompt: Tensor, rows: int, vocabulary: int
) -> Sampler:
    (batch, length), device = prompt.shape, prompt.device

    def among(*tokens: Any) -> Tensor:
        listed = [torch.as_tensor(each, device=device).flatten() for each in tokens]
        return torch.isin(torch.arange(vocabulary, device=device), torch.cat([prompt.new_empty(0), *listed]))

    def stage_of(processor: Any) -> Stage:
        match processor:
            case theirs.TopKLogitsWarper():
                return Top(min(processor.top_k, vocabulary), None)
            case theirs.TopPLogitsWarper():
                has_top_k = bool(stages) and isinstance(stages[-1], Top) and stages[-1].mass is None
                return Top(stages.pop().count if has_top_k else None, processor.top_p)
            case theirs.MinPLogitsWarper():
                return MinP(float(processor.min_p))
            case theirs.TemperatureLogitsWarper():
                return Temperature(processor.temperature)
            case theirs.RepetitionPenaltyLogitsProcessor():
                seen = torch.zeros((rows, vocabulary + 1), dtype=torch.bool, device=device)
                is_ignored = torch.arange(length, device=device) < _ignored(processor).to(device)
                seen[:batch].scatter_(1, prompt.long().clamp(max=vocabulary).masked_fill(is_ignored, vocabulary), True)
                return RepetitionPenalty(processor.penalty, seen[:, :vocabulary].contiguous())
            case theirs.MinLengthLogitsProcessor():
                return Ban(among(processor.eos_token_id), stop=processor.min_length)
            case theirs.MinNewTokensLengthLogitsProcessor():
                return Ban(
                    among(processor.eos_token_id), stop=processor.prompt_length_to_skip + processor.min_new_tokens
                )
            case theirs.SuppressTokensLogitsProcessor():
                return Ban(among(processor.suppress_tokens))
            case theirs.SuppressTokensAtBeginLogitsProcessor():
                return Ban(among(processor.begin_suppress_tokens), processor.begin_index, processor.begin_index + 1)
            case theirs.ForcedBOSTokenLogitsProcessor():
                return Force(among(processor.bos_token_id), 1)
        return Force(among(processor.eos_token_id), processor.max_length - 1)

    stages: list[Stage] = []
    for processor in processors:
        stages.append(stage_of(processor))
    ends = [each.eos_token_id for each in criteria if isinstance(each, theirs.EosTokenCriteria)]
    padding = torch.zeros(rows, dtype=torch.int64, device=device)
    if ends:
        padding[:batch] = config._pad_token_tensor
    gives_scores = bool(config.return_dict_in_generate and config.output_scores)
    return Sampler(stages, among(*ends), padding, length, bool(config.do_sample), gives_scores)
