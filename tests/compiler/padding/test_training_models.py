"""A training step of each of five tiny models, with dropout where they have it, from one trace."""

import pytest
import torch
import transformers

from tests.compiler.engine.support import Formula
from tests.compiler.padding.training import check_training

LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
WORDS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
CLASSES = {"num_labels": 3, "problem_type": "single_label_classification"}


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(max_position_embeddings=20, **WORDS, **LAYER))


def gpt2():
    config = transformers.GPT2Config(n_positions=16, n_embd=16, n_layer=1, n_head=2, use_cache=False, **WORDS)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model


def llama():
    config = transformers.LlamaConfig(num_key_value_heads=1, use_cache=False, **WORDS, **LAYER)
    return transformers.LlamaForCausalLM(config)


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, **CLASSES, **LAYER)
    return transformers.ViTForImageClassification(config)


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", **CLASSES
    )
    return transformers.ResNetForImageClassification(config)


@pytest.mark.parametrize("make", [bert, gpt2, llama])
def test_language_models(make, device):
    def batch(count, length):
        ids = torch.randint(1, 50, (count, length), device=device)
        mask = torch.arange(length, device=device) < torch.randint(2, length + 1, (count, 1), device=device)
        return [ids, mask.long(), ids.masked_fill(~mask, -100)]

    torch.manual_seed(0)
    model = Formula(lambda self, ids, mask, labels: self.net(ids, attention_mask=mask, labels=labels)[:2], net=make())
    check_training(model.to(device).train(), batch, (4, 16), (3, 7), (2, 16), (4, 3))


@pytest.mark.parametrize(
    ("make", "sizes"), [(vit, [(8, 8, 8), (5, 8, 8), (2, 8, 8)]), (resnet, [(4, 48, 48), (3, 33, 39), (2, 48, 25)])]
)
def test_image_models(make, sizes, device, monkeypatch):
    def batch(count, height, width):
        return [torch.randn(count, 3, height, width, device=device), torch.randint(3, (count,), device=device)]

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    model = Formula(lambda self, images, labels: self.net(images, labels=labels)[:2], net=make())
    check_training(model.to(device).train(), batch, *sizes)
