"""Tiny versions of public architectures. Each builder returns a model, its arguments and its keywords."""

import torch
from torch import nn

_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def _tokens():
    return torch.randint(3, 50, (2, 8))


def _padded_text():
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[0, :3] = 0
    return {"input_ids": _tokens(), "attention_mask": mask}


def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(vocab_size=50, **_ENCODER)), (), _padded_text()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=50, num_key_value_heads=1, tie_word_embeddings=True, **_ENCODER)
    return LlamaForCausalLM(config), (_tokens(),), {}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config), (), _padded_text()


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    return T5ForConditionalGeneration(config), (), {**_padded_text(), "decoder_input_ids": _tokens()}


def whisper():
    from transformers import WhisperConfig, WhisperModel

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = WhisperConfig(vocab_size=50, d_model=32, num_mel_bins=8, max_source_positions=8, **stacks, **tokens)
    return WhisperModel(config), (torch.randn(2, 8, 16),), {"decoder_input_ids": _tokens()}


def swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 16, [2], [2], [4, 4], num_classes=5), (torch.randn(1, 3, 32, 32),), {}


def swinir():
    from spandrel.architectures.SwinIR import SwinIR

    model = SwinIR(
        upscale=2, img_size=8, window_size=4, depths=[2], embed_dim=12, num_heads=[2], upsampler="pixelshuffle"
    )
    return model, (torch.rand(1, 3, 8, 8),), {}


class _DenoiseStep(nn.Module):
    def __init__(self):
        from diffusers import ControlNetModel, UNet2DConditionModel

        super().__init__()
        shared = {
            "block_out_channels": (8, 16),
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "layers_per_block": 1,
            "cross_attention_dim": 8,
            "attention_head_dim": 2,
            "norm_num_groups": 4,
        }
        self.unet = UNet2DConditionModel(up_block_types=("UpBlock2D", "UpBlock2D"), **shared)
        self.controlnet = ControlNetModel(conditioning_embedding_out_channels=(4, 8), **shared)

    def forward(self, latents, timestep, text, hint):
        down, mid = self.controlnet(latents, timestep, text, hint, conditioning_scale=0.5, return_dict=False)
        return self.unet(
            latents, timestep, text, down_block_additional_residuals=down, mid_block_additional_residual=mid
        )


def controlnet():
    inputs = torch.randn(1, 4, 5, 4), torch.tensor(500), torch.randn(1, 3, 8), torch.rand(1, 3, 10, 8)
    return _DenoiseStep(), inputs, {}


def encoder_layer():
    padding = torch.arange(8) >= torch.tensor([[5], [8]])
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return model, (torch.randn(2, 8, 32),), {"src_key_padding_mask": padding}


ARCHITECTURES = [bert, llama, gpt2, t5, whisper, swin, swinir, controlnet, encoder_layer]
