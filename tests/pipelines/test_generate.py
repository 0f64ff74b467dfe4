"""`generate()` on a compiled transformers model gives eager's tokens."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, LlamaConfig, LlamaForCausalLM

import nbtune
from tests.models.support import executor_for

GREEDY = {"do_sample": False, "pad_token_id": 0}


def small_llama(device):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, **sizes)
    return LlamaForCausalLM(config).eval().to(device)


def prompts(device):
    tokens = torch.randint(1, 64, (2, 5), device=device)
    tokens[0, :2] = 0
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def test_with_a_static_cache_the_decoding_steps_run_our_kernels(device, launches):
    model, compiling = small_llama(device), CompileConfig()
    compiling._compile_all_devices = True  # As on a GPU, where transformers turns to torch.compile by itself.
    options = GREEDY | {"max_new_tokens": 6, "cache_implementation": "static"}
    fast = nbtune.compile(model, strict=True, executor=executor_for(device))
    for _ in range(2):
        given = prompts(device)
        launches.clear()
        tokens = fast.generate(**given, **options, compile_config=compiling)
        assert torch.equal(tokens, model.generate(**given, **options, disable_compile=True))
    assert len(launches) == 6 and all(launches) and not fast.report.fallbacks


def test_a_growing_cache_is_not_compiled_token_by_token(launches):
    model, given = small_llama("cpu"), prompts("cpu")
    fast, options = nbtune.compile(model, strict=True), GREEDY | {"max_new_tokens": 4}
    for _ in range(4):
        launches.clear()
        assert torch.equal(fast.generate(**given, **options), model.generate(**given, **options))
    assert len(launches) == 1 and any('cache_implementation="static"' in note for note in fast.report.notes)


def test_pretrained_distilgpt2_gives_eagers_tokens(launches):
    model = AutoModelForCausalLM.from_pretrained("distilgpt2").eval()
    given = AutoTokenizer.from_pretrained("distilgpt2")("The quickest way from a notebook to", return_tensors="pt")
    options = GREEDY | {"max_new_tokens": 12}
    wanted, fast = model.generate(**given, **options), nbtune.compile(model, strict=True)
    assert torch.equal(fast.generate(**given, **options, cache_implementation="static"), wanted)
    assert len(launches) >= 10 and not fast.report.fallbacks
    assert torch.equal(fast.generate(**given, **options), wanted)
