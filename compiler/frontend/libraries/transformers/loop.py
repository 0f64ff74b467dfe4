"""Stands in for transformers' loop of greedy search and sampling. The host reads each token while later ones run."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput, GenerationMixin

from compiler.frontend.decoding.ahead import run_ahead
from compiler.frontend.decoding.chain import next_token
from compiler.frontend.decoding.cursor import EMITTED, GOING, INVALID, STATE, new_cursor, rows_for
from compiler.frontend.decoding.replayed import Bound, Refused, plain_modes
from compiler.frontend.ledger import this_thread
from compiler.frontend.libraries.transformers.processors import sampler_for
from compiler.frontend.libraries.transformers.step import Step
from compiler.frontend.libraries.transformers.step_call import CACHE, Names, StepCall, is_step
from compiler.support.structure import flatten

if TYPE_CHECKING:
    from compiler.frontend.libraries.transformers.generation import Generation

_INVALID = "probability tensor contains either `inf`, `nan` or element < 0"  # As `torch.multinomial` says.


class Loop:
    """One `generate()`. Where no compiled step serves, it makes an ordinary call of the model for that token."""

    def __init__(self, generation: Generation, fast: Any, prompt: Tensor, config: Any, streamer: Any) -> None:
        self._generation, self._fast, self._config, self._streamer = generation, fast, config, streamer
        self._prompt, self._names = prompt, Names.of(fast)
        self._batch, self._rows = len(prompt), rows_for(len(prompt))
        self._tokens: list[Tensor] = []
        self._scores: list[Any] = []
        self._logits: list[Any] = []
        self._is_going = True

    def run(self, processors: Any, criteria: Any, kwargs: dict[str, Any]) -> Any:
        fast, config, prompt = self._fast, self._config, self._prompt
        limits = [each.max_length for each in criteria if hasattr(each, "max_length")]
        self._most_tokens = min(limits)
        outputs = fast._prefill(prompt, config, kwargs, is_first_iteration=True)
        with plain_modes():
            self._dtype, vocabulary = outputs.logits.dtype, outputs.logits.shape[-1]
            self._cursor = new_cursor(self._batch, self._rows, -1, prompt.device)
            wanted = sampler_for(processors, criteria, config, prompt, self._rows, vocabulary)
        self._sampler, self._sample = self._generation.samplers.ready(wanted, self._dtype, self._cursor)
        self._take_output(outputs, kwargs)
        del outputs
        while self._is_going and self._length < self._most_tokens:
            inputs = fast.prepare_inputs_for_generation(self._sequences(), next_sequence_length=1, **kwargs)
            if ready := self._compiled_step(inputs, kwargs):
                self._run_ahead(*ready, kwargs)
            else:
                self._take_output(fast(**inputs, return_dict=True), kwargs)
        sequences = self._sequences()
        criteria(sequences[:, :-1], None)  # It warns of a length beyond the model's own limit.
        if self._streamer is not None:
            self._streamer.end()
        return self._result(sequences, kwargs)

    @property
    def _length(self) -> int:
        return self._prompt.shape[1] + len(self._tokens)

    def _sequences(self) -> Tensor:
        return torch.cat([self._prompt, torch.stack(self._tokens, 1).to(self._prompt.device)], 1)

    def _take_output(self, outputs: Any, kwargs: dict[str, Any]) -> None:
        self._advance(outputs, kwargs, 1)
        logits = pad(outputs.logits[:, -1].to(self._prompt.device), (0, 0, 0, self._rows - self._batch))
        self._sampler.draw(self._batch)
        self._cursor, scores = self._sample(logits.to(self._dtype), self._cursor)
        self._take(self._cursor.cpu(), (scores, logits if self._config.output_logits else None))

    def _advance(self, outputs: Any, kwargs: dict[str, Any], count: int) -> None:
        is_encoder_decoder = self._fast.config.is_encoder_decoder
        self._fast._update_model_kwargs_for_generation(outputs, kwargs, is_encoder_decoder, count)

    def _next_token(self, step: Bound) -> tuple[Tensor, tuple[Tensor | None, Tensor | None]]:
        self._sampler.draw(self._batch)
        keep = bool(self._config.output_logits)
        self._cursor, scores, logits = next_token(step, self._sample, self._cursor, self._dtype, keep)
        return self._cursor, (scores, logits)

    def _take(self, cursor: Tensor, rest: tuple[Tensor | None, Tensor | None]) -> None:
        states = cursor[STATE].tolist()
        if INVALID in states:
            raise RuntimeError(_INVALID)
        self._is_going = GOING in states
        self._tokens.append(cursor[EMITTED, : self._batch].clone())
        for kept, each in zip((self._scores, self._logits), rest, strict=True):
            if each is not None:
                kept.append(each[: self._batch].float())
        if self._streamer is not None:
            self._streamer.put(self._tokens[-1].clone())

    def _compiled_step(self, inputs: dict[str, Any], kwargs: dict[str, Any]) -> tuple[StepCall, Step, Bound] | None:
        if not (is_step(inputs, self._names) and self._generation.may_skip_calls() and self._is_plain(inputs, kwargs)):
            return None
        # For a static cache, the mask has been made ready for that cache's slots.
        given = inputs | {self._names.mask: kwargs.get(self._names.mask), "return_dict": True}
        try:
            call = StepCall(self._fast, given)
            left = self._most_tokens - self._length
            compiled, bound = self._generation.steps.ready(call, len(self._tokens) - 1, call.length + left)
        except Refused:  # The ordinary call meets the same refusal, and tells it.
            return None
        return call, compiled.step, bound

    def _is_plain(self, inputs: dict[str, Any], kwargs: dict[str, Any]) -> bool:
        """Whether the model prepares each step's inputs as any other does: tried for the next one and the last."""
        fast, prepare = self._fast, GenerationMixin.prepare_inputs_for_generation
        if (own := getattr(fast.prepare_inputs_for_generation, "__func__", None)) is prepare:
            return True
        if not getattr(own, "__module__", "").startswith("transformers.models."):  # The user's may have effects.
            return False
        sequences, last, left = self._sequences(), dict(kwargs), self._most_tokens - self._length - 1
        plain = functools.partial(prepare, fast, next_sequence_length=1)
        if not _are_equal(inputs, plain(sequences, **kwargs)):
            return False
        self._advance({}, last, left)
        sequences = pad(sequences, (0, left))
        return _are_equal(own(fast, sequences, next_sequence_length=1, **last), plain(sequences, **last))  # type: ignore[misc]

    def _run_ahead(self, call: StepCall, step: Step, bound: Bound, kwargs: dict[str, Any]) -> None:
        """Until the end, or until the step's cache is full."""
        ledger, done = self._generation.ledger, 0
        count = min(self._most_tokens - self._length, step.sizes.capacity - call.length)
        try:
            for cursor, rest in run_ahead(lambda: self._next_token(bound), count, self._prompt.device):
                done += 1
                if bound.obstacle:
                    ledger.eager(bound.obstacle, str(step.sizes))
                else:
                    ledger.compiled_calls += this_thread.counts
                self._take(cursor, rest)
                if not self._is_going:
                    break
        finally:
            goes_on = self._is_going and self._length < self._most_tokens
            is_users = self._config.return_dict_in_generate or getattr(kwargs[CACHE], "_is_user_defined", False)
            if done and (goes_on or is_users):
                step.store(call, done)
        for _ in range(done if goes_on else 0):  # One by one, or token types would repeat the last few.
            self._advance({}, kwargs, 1)

    def _result(self, sequences: Tensor, kwargs: dict[str, Any]) -> Any:
        config = self._config
        if not config.return_dict_in_generate:
            return sequences
        kind = GenerateEncoderDecoderOutput if self._fast.config.is_encoder_decoder else GenerateDecoderOnlyOutput
        scores, logits = (tuple(each) or None for each in (self._scores, self._logits))
        return kind(sequences=sequences, scores=scores, logits=logits, **{CACHE: kwargs[CACHE]})


def _are_equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    if one.keys() != other.keys():
        return False
    for name in (name for name in one if one[name] is not other[name]):
        (structure, tensors), (other_structure, others) = flatten(one[name]), flatten(other[name])
        if structure != other_structure or not all(map(torch.equal, tensors, others)):
            return False
    return True
