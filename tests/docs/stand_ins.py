"""Small things for the names that a page's examples use and do not define."""

import torch
from torch import nn

import nbtune


def classifier():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
    batches = [(torch.randn(8, 32), torch.randint(4, (8,))) for _ in range(2)]
    return {"nbtune": nbtune, "torch": torch, "model": model, "x": torch.randn(8, 32), "batches": batches}


def pipelines():
    from tests.pipelines.test_diffusers import controlnet, pipeline
    from tests.pipelines.test_generate import prompts, small_llama

    pipe = pipeline(controlnet(), "cpu")
    return {"nbtune": nbtune, "pipe": pipe, "language_model": small_llama("cpu"), "prompt": prompts("cpu")}


# The first two must run as they are written.
STAND_INS = {"README.md": dict, "docs/guide.md": dict, "docs/pipelines.md": pipelines}


def names_for(page):
    return {"__name__": "__main__", **STAND_INS.get(page, classifier)()}
