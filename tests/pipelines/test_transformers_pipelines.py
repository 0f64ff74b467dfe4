"""transformers' pipelines, each compiled in one line."""

import tokenizers
import torch
import transformers

import nbtune
from tests.pipelines.language_models import VOCABULARY, decoder, with_lora


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{each}": each for each in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def test_classification(launches):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=VOCABULARY, **sizes))
    pipe = transformers.pipeline("text-classification", model.eval(), tokenizer=tokenizer(), device="cpu")
    fast, texts = nbtune.compile(pipe, strict=True, freeze=True, executor="interpreter"), ["w3 w4 w5", "w9 w8 w7"] * 10
    ours, theirs = ([each["score"] for each in run(texts)] for run in (fast, pipe))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    assert isinstance(fast, type(pipe)) and fast.model is model and all(launches)
    assert fast.report.calls == {"compiled": 20, "eager": 0} and not fast.report.fallbacks
    assert [(each.name, each.calls) for each in fast.report.modules] == [("model", 20)]
    assert not any("Though frozen" in note for note in fast.report.notes)


def test_generation_with_an_adapter():
    pipe = transformers.pipeline("text-generation", with_lora().eval(), tokenizer=tokenizer(), device="cpu")
    fast, options = nbtune.compile(pipe, strict=True), {"max_new_tokens": 5, "do_sample": False}
    assert fast("w3 w4 w5", **options) == pipe("w3 w4 w5", **options)
    assert fast.report.calls == {"compiled": 5, "eager": 0} and not fast.report.fallbacks
    prompt, steps = fast.report.modules
    assert (prompt.calls, steps.calls) == (1, 4) and steps.eager_ms and steps.compiled_ms


def test_a_model_of_ones_own_that_generates_within_a_method():
    class Chat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = decoder("llama")

        def answer(self, tokens):
            return self.lm.generate(torch.tensor([tokens]), max_new_tokens=3).tolist()

    fast = nbtune.compile(chat := Chat().eval(), strict=True)
    assert fast.answer([3, 4, 5]) == chat.answer([3, 4, 5])
    assert fast.report.calls == {"compiled": 3, "eager": 0}
