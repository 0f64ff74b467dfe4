"""Tiny architectures that no benchmark has. Each gives a model, and a function that draws its keywords."""

import torch
from torch import nn

_LAYER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def _tokens():
    return torch.randint(3, 50, (2, 8))


def _padded_text(left=False):
    mask = (torch.arange(8) < torch.tensor([[torch.randint(2, 8, ())], [8]])).long()
    return {"input_ids": _tokens(), "attention_mask": mask.flip(1) if left else mask}


def _padded_decoder(family, **options):
    import transformers

    config = getattr(transformers, f"{family}Config")(vocab_size=50, num_key_value_heads=1, **_LAYER, **options)
    return getattr(transformers, f"{family}ForCausalLM")(config), lambda: _padded_text(left=True)


def gemma2():
    """Hand-written attention with capped scores and a sliding window."""
    return _padded_decoder("Gemma2", head_dim=16, sliding_window=4, attn_implementation="eager")


def qwen2():
    return _padded_decoder("Qwen2", tie_word_embeddings=True)


def deberta():
    """Gathers its relative positions inside the attention scores."""
    from transformers import DebertaV2Config, DebertaV2Model

    relative = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
    model = DebertaV2Model(DebertaV2Config(vocab_size=50, type_vocab_size=2, **relative, **_LAYER))
    return model, lambda: {**_padded_text(), "token_type_ids": _tokens() % 2}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config), lambda: {**_padded_text(), "labels": _tokens()}


def whisper():
    from transformers import WhisperConfig, WhisperModel

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = WhisperConfig(vocab_size=50, d_model=32, num_mel_bins=8, max_source_positions=8, **stacks, **tokens)
    # Making its cache deep-copies the config, at which an older Dynamo breaks.
    config.use_cache = False
    return WhisperModel(config), lambda: {"input_features": torch.randn(2, 8, 16), "decoder_input_ids": _tokens()}


def mobilenet():
    """Depthwise and dilated convolutions, with squeeze and excitation."""
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

    blocks = [(8, 3, 16, 8, True, "RE", 2, 1, 1), (8, 5, 16, 8, True, "HS", 1, 2, 1)]
    model = MobileNetV3([InvertedResidualConfig(*block) for block in blocks], 16, num_classes=5)
    return model, lambda: {"x": torch.randn(2, 3, 15, 15)}


def vae_middle():
    """Its group norm reads a transposed tensor."""
    from diffusers.models.unets.unet_2d_blocks import UNetMidBlock2D

    model = UNetMidBlock2D(8, None, resnet_groups=2, attention_head_dim=8)
    return model, lambda: {"hidden_states": torch.randn(1, 8, 5, 6)}


def encoder_layer():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return model, lambda: {"src": torch.randn(2, 8, 32), "src_key_padding_mask": _padded_text()["attention_mask"] == 0}
