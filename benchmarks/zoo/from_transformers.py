"""transformers' families, by model type. Each config is shrunk by its fields' names, and then as its row says."""

from __future__ import annotations

import inspect
from typing import Any

from benchmarks.zoo.specimen import Specimen, images, noise, padding_mask, tokens, waveforms

_LENGTH, _SIDE, _VOCABULARY = 24, 64, 256
_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embedding_size projection_dim pooler_hidden_size word_embed_proj_dim "
    "output_hidden_size attention_hidden_size moe_intermediate_size shared_expert_intermediate_size image_size",
    128: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner max_position_embeddings "
    "n_positions",
    1: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_key_value_heads",
    2: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_experts_per_tok",
    4: "num_experts num_local_experts n_routed_experts",
    16: "patch_size sliding_window rotary_dim",
    32: "head_dim d_kv d_head",
    _VOCABULARY: "vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_TWO_LAYERS = {"num_hidden_layers": 2}
_WAVEFORM = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
_PLAIN = """albert bart bert biogpt blenderbot bloom clip cohere convbert ctrl data2vec-vision deberta deberta-v2
dinov2 dinov3_vit distilbert electra ernie falcon gemma gpt2 gpt_bigcode gpt_neox gptj granite granitemoe ijepa
layoutlm llama m2m_100 mamba marian mistral mixtral mpnet mpt nystromformer olmo2 olmoe opt pegasus persimmon phi phi3
qwen2 qwen2_moe qwen3 qwen3_moe roberta roformer siglip stablelm starcoder2 t5 umt5 vit xglm xlnet
arcee bitnet glm4 helium imagegpt luke megatron-bert rembert smollm3 splinter xlm"""

FAMILIES: dict[str, dict[str, Any]] = {name: {} for name in _PLAIN.split()} | {
    "audio-spectrogram-transformer": {"max_length": 64, "num_mel_bins": 32},
    "codegen": {"n_embd": 128, "n_head": 4},
    "convnext": {"num_stages": 2, "hidden_sizes": [32, 64], "depths": [1, 1], "patch_size": 4},
    "deepseek_v3": _LATENT
    | {"first_k_dense_replace": 0, "n_group": 2, "topk_group": 1, "num_key_value_heads": 2, "head_dim": 16},
    "esm": {"vocab_size": _VOCABULARY, "pad_token_id": 1},
    "gemma2": _TWO_LAYERS,
    "gemma3_text": _TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gpt_oss": _TWO_LAYERS,
    "hubert": _WAVEFORM,
    "longformer": {"attention_window": 8},
    "mobilebert": {"intra_bottleneck_size": 32, "embedding_size": 32, "num_feedforward_networks": 2},
    "modernbert": _TWO_LAYERS | {"local_attention": 8},
    "nemotron": {"num_key_value_heads": 1},
    "segformer": {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [32, 64], "num_labels": 8},
    "squeezebert": {},
    "swinv2": {"embed_dim": 32, "depths": [2], "num_heads": [2], "patch_size": 4, "window_size": 8},
    "wav2vec2": _WAVEFORM,
    "wavlm": _WAVEFORM,
    "whisper": {"max_source_positions": 32, "num_mel_bins": 16},
    "yolos": {"image_size": [_SIDE, _SIDE], "num_detection_tokens": 8},
}
_HEADS = {"segformer": "AutoModelForSemanticSegmentation"}


def build(name: str) -> Specimen:
    import transformers

    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**_shrunk(kind()) | FAMILIES[name])
    model = getattr(transformers, _HEADS.get(name, "AutoModel")).from_config(config)
    return Specimen(model, kwargs=_inputs(model, config))


def _shrunk(config: Any) -> dict[str, Any]:
    fields = vars(config)
    small: dict[str, Any] = {name: size for name, size in _SMALL.items() if type(fields.get(name)) is int}
    small |= {name: 1 for name, value in fields.items() if name.endswith("token_id") and type(value) is int}
    return small | {name: _shrunk(fields[name]) for name in config.sub_configs if fields.get(name) is not None}


def _inputs(model: Any, config: Any) -> dict[str, Any]:
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {
        "input_ids": tokens(3, _VOCABULARY, _LENGTH),
        "decoder_input_ids": tokens(3, _VOCABULARY, _LENGTH // 2),
        "decoder_attention_mask": padding_mask(_LENGTH // 2),  # Without one, UMT5's eager decoder is not causal.
        "pixel_values": images(3, _SIDE, _SIDE),
        "input_features": noise(16, 64),
        "input_values": noise(64, 32) if hasattr(config, "num_mel_bins") else waveforms(800),
        "use_cache": False,
    }
    if "input_ids" in accepted:
        inputs["attention_mask"] = padding_mask(_LENGTH)
    return {name: value for name, value in inputs.items() if name in accepted}
