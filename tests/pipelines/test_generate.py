"""`generate()` on a compiled transformers model gives eager's tokens, scores and cache."""

import copy
import math
import threading
import weakref

import pytest
import torch
import transformers
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList

import nbtune
from compiler.frontend import controller_of
from compiler.frontend.decoding import ahead
from compiler.frontend.libraries.transformers import steps
from compiler.runtime.cuda_graph import CudaGraph
from tests.pipelines.language_models import (
    FAMILIES,
    VOCABULARY,
    assert_same,
    assert_same_cache,
    compilations,
    compiled,
    decoder,
    prompts,
)


@pytest.fixture(autouse=True)
def queueing_ahead(monkeypatch):
    """As on a GPU, where steps run on past the last token."""
    monkeypatch.setitem(ahead.STEPS_AHEAD, "cpu", 2)


@pytest.fixture(scope="module")
def models():
    return {}


@pytest.fixture
def llama(models, device):
    """Shared, since compiling it takes longer than any test of it."""
    if device not in models:
        models[device] = compiled(FAMILIES["llama"], device, freeze=True)
        models[device][1].generate(**prompts(device), max_new_tokens=2)
    model, fast = models[device]
    yield model, fast
    assert not [event for event in fast.report.events if event.kind == "eager" and "decoding" in event.inputs]


class Streamer:
    def __init__(self, on_token=lambda count: None):
        self.received, self._on_token = [], on_token

    def put(self, tokens):
        self.received.append(tokens.tolist())
        self._on_token(len(self.received))

    def end(self):
        self.received.append("end")


IN_ATEN = [family for family in FAMILIES if family not in ("llama", "gpt2", "t5", "peft")]  # On a CPU, to save time.


@pytest.mark.parametrize(
    ("family", "interprets"),
    [
        *((family, family not in IN_ATEN) for family in FAMILIES),
        *(pytest.param(family, True, marks=pytest.mark.slow) for family in IN_ATEN),
    ],
)
def test_each_family_runs_compiled_for_every_token(family, interprets, device, launches):
    kernels = device == "cuda" or interprets
    model, fast = compiled(FAMILIES[family], device, kernels, freeze=family in ("t5", "qwen"))
    assert_same(fast, model, **prompts(device, batch=2 if family in ("t5", "mistral") else 1), max_new_tokens=4)
    assert fast.report.calls == {"compiled": 4 + (family == "t5"), "eager": 0} and all(launches) == kernels
    assert not [each for each in fast.report.fallbacks if "topk" not in each.op]
    [step] = controller_of(fast).step_programs
    assert step.executable.overwritten and step.executable.prepared_bytes < 32 * 32 * 4  # Less than one weight.
    assert any("last_key" in spec.anchors[-1].args for spec, _ in step.executable.plan.tunable())
    assert controller_of(fast).compilation.uses.count == 0 or not fast.report.frozen


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": list(range(3, VOCABULARY, 4)), "max_new_tokens": 30, "output_logits": True},
        {"eos_token_id": list(range(1, VOCABULARY)), "min_new_tokens": 3},
        {"eos_token_id": list(range(VOCABULARY))},
        {"max_new_tokens": None, "max_length": 9, "forced_eos_token_id": 3, "suppress_tokens": [*range(0, 64, 2)]},
        {"repetition_penalty": 1.7, "begin_suppress_tokens": [*range(32)], "max_new_tokens": 20},
        {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "eos_token_id": [5, 9]},
        {"do_sample": True, "top_k": 0, "top_p": 0.7},
    ],
    ids=["ends", "least", "at once", "forced", "penalty", "sampling", "top-p"],
)
def test_the_loop_on_the_device_follows_each_option(options, llama, device):
    model, fast = llama
    before = sum(fast.report.calls.values())
    result = assert_same(fast, model, **prompts(device), **options)
    assert sum(fast.report.calls.values()) - before == result.sequences.size(1) - 5


@pytest.mark.gpu
def test_a_token_is_one_cuda_graph_which_goes_with_the_weights(monkeypatch):
    model, fast = compiled(FAMILIES["llama"], "cuda")
    assert_same(fast, model, **prompts("cuda", 1))
    replayed, replay = [], CudaGraph.replay
    monkeypatch.setattr(CudaGraph, "replay", lambda graph: replayed.append(weakref.ref(graph)) or replay(graph))
    fast.generate(**prompts("cuda", 1), min_new_tokens=12, max_new_tokens=12)
    assert len({id(graph()) for graph in replayed[-10:]}) == 1
    model.cpu()
    assert replayed[-1]() is None


def test_new_lengths_limits_batches_and_settings_compile_no_step(llama, device):
    model, fast = llama
    sampling = {"do_sample": True, "top_k": 8}
    assert_same(fast, model, **prompts(device), **sampling, temperature=0.5, top_p=0.9)
    before = [each for each in compilations(fast) if each.startswith("a ")]
    assert_same(fast, model, **prompts(device, 4, 9), **sampling, temperature=2.0, top_p=0.5, max_new_tokens=17)
    assert [each for each in compilations(fast) if each.startswith("a ")] == before


def test_a_chat_goes_on_with_its_cache_compiled_or_not(llama, device):
    (model, fast), tokens = llama, prompts(device)["input_ids"].clamp(min=1)
    ours, theirs = DynamicCache(), DynamicCache()
    for generate in (fast.generate, fast.generate, model.generate, fast.generate):
        wanted = model.generate(tokens, past_key_values=theirs, max_new_tokens=4)
        with torch.inference_mode(generate == fast.generate and tokens.size(1) > 5):
            assert torch.equal(generate(tokens, past_key_values=ours, max_new_tokens=4), wanted)
        fast.generate(**prompts(device), max_new_tokens=3)
        assert_same_cache(ours, theirs)
        tokens = torch.cat([wanted, tokens[:, :2]], 1)


def test_a_static_cache_is_filled_and_never_handed_to_torch_compile(device):
    model, fast = compiled(FAMILIES["mistral"], device)
    compiling = transformers.CompileConfig()
    compiling._compile_all_devices = True  # As on a GPU, where transformers turns to torch.compile by itself.
    options = prompts(device) | {"cache_implementation": "static", "max_new_tokens": 8}
    assert_same(fast, model, **options)
    wanted = model.generate(**options, no_repeat_ngram_size=2, disable_compile=True)
    assert torch.equal(fast.generate(**options, no_repeat_ngram_size=2, compile_config=compiling), wanted)
    assert fast.report.calls["compiled"] >= 15 and len(controller_of(fast).compilation.steps) == 1


def test_a_full_cache_gives_way_to_a_larger_one_and_frees_its_memory(monkeypatch, device):
    monkeypatch.setattr(steps, "_LEAST_CAPACITY", 8)
    monkeypatch.setattr(steps, "_FIRST_ROOM", 2)
    model, fast = compiled(FAMILIES["gpt2"], device)
    given = prompts(device)
    given["token_type_ids"] = given["input_ids"].flip(1)
    assert_same(fast, model, **given, max_new_tokens=12)
    assert_same(fast, model, **given, max_new_tokens=12)
    controller = controller_of(fast)
    assert len(controller.compilation.steps) == 2 and len(controller.step_programs) == 1
    assert fast.report.calls == {"compiled": 24, "eager": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": LogitsProcessorList([lambda tokens, scores: scores.roll(tokens.size(1), 1)])},
        {"stopping_criteria": StoppingCriteriaList([lambda tokens, scores, **_: tokens.sum(1) > 200])},
        {"num_beams": 3, "length_penalty": 0.5},
    ],
    ids=["processor", "criterion", "beams"],
)
def test_the_rest_gets_compiled_steps_in_transformers_own_loop(options, llama, device):
    (model, fast), given = llama, prompts(device, batch=1 if "num_beams" in options else 3)
    before = fast.report.calls["compiled"]
    result = assert_same(fast, model, **given, **options)
    assert fast.report.calls["compiled"] - before >= len(result.scores) - 1 > 0


def test_a_streamer_gets_eagers_tokens_and_an_interrupt_leaves_a_whole_cache(llama, device):
    def interrupt(count):
        if count == 4:
            raise KeyboardInterrupt

    options, found = prompts(device) | {"max_new_tokens": 30, "eos_token_id": list(range(3, VOCABULARY, 8))}, []
    for each in llama:
        stopped, whole, cache = Streamer(interrupt), Streamer(), DynamicCache()
        with pytest.raises(KeyboardInterrupt):
            each.generate(**options | {"eos_token_id": None}, streamer=stopped, past_key_values=cache)
        each.generate(**options, streamer=whole)
        found.append((stopped.received, whole.received, cache))
    assert found[0][:2] == found[1][:2]
    assert_same_cache(found[0][2], found[1][2])


def test_threads_take_turns(llama, device):
    (model, fast), calls, results = llama, [prompts(device) for _ in range(3)], {}

    def generate(number):
        results[number] = fast.generate(**calls[number], max_new_tokens=20)

    threads = [threading.Thread(target=generate, args=(number,)) for number in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert all(torch.equal(results[number], model.generate(**calls[number], max_new_tokens=20)) for number in range(3))


def test_sampling_has_eagers_distribution_and_repeats_under_a_seed(monkeypatch, device):
    model, fast = compiled(FAMILIES["llama"], device)
    monkeypatch.setattr(steps, "_LEAST_CAPACITY", 8)
    rows, options = 1000, {"do_sample": True, "temperature": 2.0, "top_k": 6, "top_p": 0.9, "max_new_tokens": 2}
    given = {name: each.expand(rows, -1) for name, each in prompts(device, 1).items()} | options
    torch.manual_seed(2)
    ours = fast.generate(**given)
    theirs = model.generate(**given)
    torch.manual_seed(2)
    assert torch.equal(fast.generate(**given), ours) and not torch.equal(ours, theirs)
    pairs = [(each[:, -2] * VOCABULARY + each[:, -1]).bincount(minlength=VOCABULARY**2) for each in (ours, theirs)]
    cells = sum(pairs) > 0
    chi_squared, freedom = ((pairs[0] - pairs[1]).square() / sum(pairs))[cells].sum(), int(cells.sum()) - 1
    assert freedom > 10 and chi_squared < freedom + 4 * math.sqrt(2 * freedom) and not fast.report.calls["eager"]


def test_changes_to_the_model_are_followed_and_hooks_fire_once_for_each_token(device):
    (model, fast), given, seen = compiled(FAMILIES["llama"], device, freeze=True), prompts(device), []
    assert_same(fast, model, **given)
    with torch.no_grad():
        model.lm_head.weight.neg_()
    assert_same(fast, model, **given)
    with model.register_forward_hook(lambda module, args, output: seen.append(output.logits.shape)):
        assert_same(fast, model, **given)
    assert len(seen) == 16 and seen[:8] == seen[8:] and not fast.report.calls["eager"]
    with model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output.shape)):
        assert_same(fast, model, **given)
    assert len(seen) == 32 and fast.report.calls["eager"] == 7
    assert any("changes Python objects, as a hook" in event.reason for event in fast.report.events)
    with torch.no_grad():
        model.lm_head.weight[3] = math.nan
    with pytest.raises(RuntimeError, match="probability tensor"):
        fast.generate(**given, do_sample=True, top_k=0, max_new_tokens=2)
    assert_same(copy.deepcopy(fast).double(), copy.deepcopy(model).double(), **given, output_scores=False)


def test_under_autocast_the_steps_are_compiled_too(device):
    (model, fast), options = (
        compiled(FAMILIES["llama"], device),
        {"output_logits": True, "return_dict_in_generate": True},
    )
    given = prompts(device) | {"max_new_tokens": 2, "suppress_tokens": [0, *range(2, 64)]}
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (each.generate(**given, **options).logits[1] for each in (fast, model))
    assert (ours - theirs).norm() < 0.05 * theirs.norm() and fast.report.calls == {"compiled": 2, "eager": 0}


def local_attention():
    """It cuts its window out of the last keys, whether or not those are filled."""
    layers = {"num_layers": 1, "num_heads": 2, "attention_types": [[["local"], 1]], "window_size": 4}
    model = transformers.GPTNeoForCausalLM(transformers.GPTNeoConfig(vocab_size=VOCABULARY, hidden_size=32, **layers))
    model._can_compile_fullgraph = True
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (local_attention, "gives other logits"),
        (lambda: decoder("llama", sliding_window=20), "leaves its sliding window to the cache"),
        (lambda: decoder("lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"]), "more than keys"),
    ],
)
def test_a_model_that_our_cache_does_not_suit_decodes_eagerly_and_says_why(build, reason):
    model, fast = compiled(build)
    given = prompts() | {"max_new_tokens": 24}
    assert torch.equal(fast.generate(**given), model.generate(**given))
    assert fast.report.calls == {"compiled": 1, "eager": 23}
    assert [event.count for event in fast.report.events if reason in event.reason] == [23]


def test_outside_generate_a_growing_cache_is_not_compiled_token_by_token():
    (model, fast), cache, tokens = compiled(FAMILIES["llama"]), DynamicCache(), prompts()["input_ids"]
    with torch.no_grad():
        logits = [fast(tokens[:, [place]], past_key_values=cache).logits for place in range(5)]
        torch.testing.assert_close(torch.cat(logits, 1), model(tokens).logits)
    assert fast.report.calls == {"compiled": 1, "eager": 4} and any("generate()" in note for note in fast.report.notes)


def test_autotune_searches_the_step_too_and_a_colleague_gets_it(tmp_path, device):
    torch.manual_seed(0)
    model, given, config = FAMILIES["llama"]().eval().to(device), prompts(device, 1), tmp_path / "tuned.json"
    fast = nbtune.autotune(model, trials=6, budget=None, config=config, strict=True)
    assert_same(fast, model, **given)
    [step] = controller_of(fast).step_programs
    assert step.key in config.read_text() and 0 < fast.report.trials <= 6
    assert f"model-{step.key}" in fast.report.studies
    again = nbtune.compile(model, config=config, strict=True)
    assert_same(again, model, **given)
    assert controller_of(again).step_programs[0].key == step.key
