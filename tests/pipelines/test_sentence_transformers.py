"""A pretrained embedding model, called through its own `encode`."""

import random

import torch

import nbtune

TEXT = "the quick kernel pads every batch of unpredictable sentences , and then averages only their true tokens"


def test_encode_gives_eagers_embeddings(traces):
    from sentence_transformers import SentenceTransformer  # Seconds that other tests need not wait.

    draw, model = random.Random(0), SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    sentences = [" ".join(draw.choices(TEXT.split(), k=draw.randint(2, 24))) for _ in range(203)]
    wanted = model.encode(sentences, batch_size=8, convert_to_tensor=True)
    fast = nbtune.compile(model, strict=True, compile_after=0, freeze=True)
    torch.testing.assert_close(fast.encode(sentences, batch_size=8, convert_to_tensor=True), wanted)
    assert fast.report.calls == {"compiled": 26, "eager": 0} and not fast.report.fallbacks
    assert not any("Though frozen" in note for note in fast.report.notes)
    assert len(traces) <= 3  # The first batch, other lengths, and the smaller last batch.
