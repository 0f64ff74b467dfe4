"""Small language models of each family, and how their `generate()` is compared with eager's."""

import peft
import torch
import transformers

import nbtune
from tests.models.support import executor_for

VOCABULARY = 64
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_hidden_layers": 1,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def decoder(kind, **changes):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **_DECODER | changes))


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "initializer_factor": 2.0}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, eos_token_id=None, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["q_proj", "up_proj"])
    return peft.get_peft_model(decoder("llama"), config)


FAMILIES = {
    "llama": lambda: decoder("llama"),
    "qwen": lambda: decoder("qwen3"),
    "gpt2": lambda: decoder("gpt2"),
    "mistral": lambda: decoder("mistral", sliding_window=4),
    "gemma": lambda: decoder(
        "gemma3_text", sliding_window=4, num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]
    ),
    "experts": lambda: decoder("mixtral", num_local_experts=4),
    "t5": t5,
    "peft": with_lora,
}


def compiled(build, device="cpu", kernels=False, **options):
    """The model and its compiled form. On the CPU, generated kernels run only with `kernels`, since they are slow."""
    torch.manual_seed(0)
    model = build().eval().to(device)
    return model, nbtune.compile(model, strict=True, executor=executor_for(device) if kernels else "auto", **options)


def prompts(device="cpu", batch=3, length=5):
    """The first is padded, if there are several."""
    tokens = torch.randint(1, VOCABULARY, (batch, length), device=device)
    tokens[0, : 2 * (batch > 1)] = 0
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def assert_same(fast, model, **options):
    """Under one seed. Gives the compiled model's result."""
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True} | options
    results = []
    for each in (fast, model):
        torch.manual_seed(1)
        results.append(each.generate(**options, disable_compile=True))
    ours, theirs = results
    assert torch.equal(ours.sequences, theirs.sequences) and ours.keys() == theirs.keys()
    for name in {"scores", "logits"}.intersection(ours):
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-4, rtol=1e-4)
    assert_same_cache(ours.past_key_values, theirs.past_key_values)
    return ours


def assert_same_cache(ours, theirs):
    assert type(ours) is type(theirs) and int(ours.get_seq_length()) == int(theirs.get_seq_length())
    halves = (getattr(each, "self_attention_cache", each) for each in (ours, theirs))
    layers = [[(layer.keys, layer.values) for layer in half.layers] for half in halves]
    torch.testing.assert_close(*layers, atol=2e-4, rtol=1e-4)


def compilations(fast):
    return [event.inputs for event in fast.report.events if event.kind == "compiled"]
