"""`python -m benchmarks.quality`: what `precision=` does to pretrained models, on other inputs than their example.

It needs no GPU. The text is from Python's documentation, and the photographs are scikit-learn's and matplotlib's.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import nbtune
from benchmarks.results import provenance
from compiler.support.files import replace_atomically

Case = tuple[nn.Module, list[Tensor], Callable[[Any], Tensor]]
"""A model, its example and then other inputs, and what picks its answer from its result."""

PRECISIONS = ("float8", "int8", "int4")
_PROSE = ("objects", "execmodel", "exceptions", "import", "try", "function", "assignment", "calls", "class")


def _passages(name: str, length: int) -> list[Tensor]:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    texts = (" ".join(topics[topic].split()) for topic in _PROSE)
    return [tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids for text in texts]


def gpt2() -> Case:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name := "openai-community/gpt2", use_cache=False)
    return model, _passages(name, 256), lambda result: result.logits


def minilm() -> Case:
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return AutoModel.from_pretrained(name), _passages(name, 128), lambda result: result.last_hidden_state


def resnet50() -> Case:
    import PIL.Image
    import timm
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photographs = [*map(PIL.Image.fromarray, load_sample_images().images)]
    photographs.append(PIL.Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))))
    return model, [prepare(each)[None] for each in photographs], lambda result: result


CASES = {"gpt2": gpt2, "all-MiniLM-L6-v2": minilm, "resnet50.a1_in1k": resnet50}


@torch.no_grad()
def measure(case: Case, precision: str, max_error: float | None = None) -> dict[str, Any]:
    """Without a GPU every layer that fits is narrowed, which is the most that a GPU would do."""
    model, (example, *others), answer = case
    fast = nbtune.compile(model.eval(), example, freeze=True, strict=True, precision=precision, max_error=max_error)
    [graph] = fast.report.precision
    pairs = [(answer(fast(each)), answer(model(each))) for each in others]
    figures = {"narrow_layers": graph.chosen.narrow_layers, "layers": len(graph.layers), "max_error": graph.max_error}
    figures |= {"example_error": graph.chosen.error, "eager_calls": fast.report.calls["eager"]}
    figures["error"] = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)
    if graph.chosen.divergence is not None:
        tokens = torch.cat([each[0, 1:] for each in others])
        sides = (torch.cat([logits[0, :-1] for logits in side]) for side in zip(*pairs, strict=True))
        ours, theirs = (math.exp(nn.functional.cross_entropy(side, tokens)) for side in sides)
        figures |= {"perplexity": ours, "full_perplexity": theirs, "divergence": graph.chosen.divergence}
    return figures


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "quality.json")
    path, rows, source = parser.parse_args(argv).output, {}, provenance(None)
    for name, load in CASES.items():
        case = load()
        for precision, max_error in (*((each, None) for each in PRECISIONS), ("int4", 100)):
            label = f"{name}, {precision}{', every layer' * bool(max_error)}"
            rows[label] = measure(case, precision, max_error) | source
            print(label, {key: value for key, value in rows[label].items() if key not in source}, flush=True)
    replace_atomically(path, f"{json.dumps({'device': 'CPU', 'workloads': rows}, indent=1)}\n".encode())
    return 0


if __name__ == "__main__":
    sys.exit(main())
