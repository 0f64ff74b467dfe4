"""Small things for the names that a page's examples use and do not define."""

from types import SimpleNamespace

import torch
from torch import nn

import nbtune


def classifier():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
    batches = [(torch.randn(8, 32), torch.randint(4, (8,))) for _ in range(2)]
    return {"nbtune": nbtune, "torch": torch, "model": model, "x": torch.randn(8, 32), "batches": batches}


def pipelines():
    class Pipeline:
        def __init__(self):
            self.unet = classifier()["model"]

        def __call__(self, x):
            return SimpleNamespace(images=self.unet(x))

    return {"nbtune": nbtune, "pipe": Pipeline(), "request": {"x": torch.randn(8, 32)}}


def generation():
    from tests.pipelines.language_models import decoder, prompts

    return {"nbtune": nbtune, "torch": torch, "language_model": decoder("llama").eval(), "prompt": prompts()}


# The first two must run as they are written.
STAND_INS = {"README.md": dict, "docs/guide.md": dict, "docs/pipelines.md": pipelines, "docs/generation.md": generation}


def names_for(page):
    return {"__name__": "__main__", **STAND_INS.get(page, classifier)()}
