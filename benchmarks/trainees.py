"""Workloads for training."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compiler.support.errors import UsageError, summarize

_FUSED_ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)


def _classification_loss(model: Any, inputs: Tensor, classes: Tensor) -> Tensor:
    result = model(inputs)
    return nn.functional.cross_entropy(getattr(result, "logits", result), classes)


def _own_loss(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens, labels=labels).loss
    return loss


@dataclass(frozen=True)
class Trainee:
    model: nn.Module
    batch: Callable[[], tuple[Tensor, Tensor]]
    """New inputs and their labels."""
    optimizer: Callable[[Any], torch.optim.Optimizer]
    loss: Callable[[Any, Tensor, Tensor], Tensor] = _classification_loss


def _images(count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 3, 224, 224), torch.randint(1000, (count,))


def _text(count: int) -> tuple[Tensor, Tensor]:
    return (tokens := torch.randint(50000, (count, 1024))), tokens.clone()


def _resnet50() -> Trainee:
    from torchvision.models import resnet50

    model = resnet50()
    for name, norm in model.named_modules():
        if name.endswith("bn3"):  # With full-sized branches, rounding alone changes the first gradients entirely.
            nn.init.constant_(norm.weight, 0.1)
    return Trainee(model, partial(_images, 32), partial(torch.optim.SGD, lr=0.01, momentum=0.9))


def _bert() -> Trainee:
    from transformers import BertConfig, BertForSequenceClassification

    model, adam = BertForSequenceClassification(BertConfig(num_labels=8)), partial(torch.optim.AdamW, lr=2e-5)
    return Trainee(model, lambda: (torch.randint(1, 30000, (32, 128)), torch.randint(8, (32,))), adam)


def _gpt2() -> Trainee:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False))
    return Trainee(model, partial(_text, 8), _FUSED_ADAMW, _own_loss)


def _convnext() -> Trainee:
    import timm

    return Trainee(timm.create_model("convnext_tiny"), partial(_images, 64), _FUSED_ADAMW)


def _lora() -> Trainee:
    """Float32 adapters of rank 16 on the queries and values of a bfloat16 model."""
    from peft import LoraConfig, get_peft_model

    from benchmarks.generators import GENERATORS

    base: Any = GENERATORS["llama-1b"]("cuda" if torch.cuda.is_available() else "cpu")[0]
    base.config.use_cache = False
    model = get_peft_model(base, LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    return Trainee(model, partial(_text, 4), _FUSED_ADAMW, _own_loss)


TRAINEES = {
    "resnet50-b32": _resnet50,
    "bert-b32": _bert,
    "gpt2-b8": _gpt2,
    "convnext-t-b64": _convnext,
    "llama-1b-lora": _lora,
}


def find_trainee(name: str) -> Callable[[], Trainee]:
    try:
        return TRAINEES.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        known = ", ".join(TRAINEES)
        raise UsageError(f"Cannot load {name!r} ({summarize(error)}). Use MODULE:FUNCTION, or: {known}.") from None
