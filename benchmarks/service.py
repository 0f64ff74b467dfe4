"""An embedding service: a small BERT, and a seeded stream of requests whose batch and length keep changing."""

import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from benchmarks.building import ready

BATCHES = (1, 1, 1, 2, 4, 7, 16)
SHORTEST, LONGEST = 8, 200
_MEAN_EXTRA_LENGTH = 30

Request = tuple[Tensor, Tensor]
"""Token ids and a padding mask."""


class Service:
    def __init__(self, device: str, layers: int, width: int, longest: int) -> None:
        from transformers import BertConfig, BertModel

        torch.manual_seed(0)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans for tens of milliseconds at each new shape.
        config = BertConfig(
            hidden_size=width, num_hidden_layers=layers, num_attention_heads=width // 32, intermediate_size=4 * width
        )
        self.device, self.longest, self._random = torch.device(device), longest, random.Random(0)
        self.model = ready(BertModel(config), device, torch.float16 if self.device.type == "cuda" else torch.float32)

    def request(self, batch: int, length: int) -> Request:
        """The first text is the longest, as when a tokenizer pads a batch."""
        lengths = torch.cat([torch.tensor([length]), torch.randint(1, length + 1, (batch - 1,))])
        mask = (torch.arange(length) < lengths[:, None]).long()
        return (torch.randint(1, 30000, (batch, length)) * mask).to(self.device), mask.to(self.device)

    def next_request(self) -> Request:
        length = SHORTEST + int(self._random.expovariate(1 / _MEAN_EXTRA_LENGTH))
        return self.request(self._random.choice(BATCHES), min(length, self.longest))

    def serve(self, model: Callable[..., Any], requests: Iterable[Request]) -> list[float]:
        """The seconds until each answer is there. The next call follows at once."""
        seconds = []
        self.synchronize()
        for request in requests:
            began = time.perf_counter()
            model(*request)
            self.synchronize()
            seconds.append(time.perf_counter() - began)
        return seconds

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # Not the device, on which a plan may be being captured.
