"""With real weights, greedy tokens are eager's."""

import pytest
import torch
import transformers

import nbtune


def text(name, kind, prompt):
    return kind.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")


def speech():
    """A chirp, which Whisper describes in a few words."""
    name, seconds = "openai/whisper-tiny", torch.arange(32_000) / 16_000
    extractor, sound = transformers.AutoFeatureExtractor.from_pretrained(name), (2000 * seconds.square()).sin()
    given = extractor(sound.numpy(), sampling_rate=16_000, return_tensors="pt")
    return transformers.WhisperForConditionalGeneration.from_pretrained(name), {
        **given,
        "language": "en",
        "min_new_tokens": 12,
    }


MODELS = {
    "distilgpt2": lambda: text("distilgpt2", transformers.AutoModelForCausalLM, "The quickest way from a notebook to"),
    "t5-small": lambda: text(
        "google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, "translate English to German: The house is small."
    ),
    "whisper-tiny": speech,
}


@pytest.mark.parametrize(
    "name", ["distilgpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5-small", "whisper-tiny"))]
)
def test_greedy_tokens_are_eagers(name, device):
    model, given = MODELS[name]()
    given = {key: each.to(device) if torch.is_tensor(each) else each for key, each in given.items()}
    model, options = model.eval().to(device), {"do_sample": False, "max_new_tokens": 12}
    fast = nbtune.compile(model, strict=True)
    assert torch.equal(fast.generate(**given, **options), model.generate(**given, **options))
    assert fast.report.calls["compiled"] >= 6 and not fast.report.calls["eager"] and not fast.report.fallbacks
    assert not any("own loop" in note for note in fast.report.notes)
