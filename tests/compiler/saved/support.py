"""Compiles without timing, and edits a saved file as someone who knows the format could."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from compiler.engine.settings import Settings
from compiler.frontend import compile_model, controller_of
from compiler.saved.saving import save
from tests.compiler.frontend.support import prepared

SAMPLE, SAMPLE_2, SAMPLE_3 = (Path(__file__).with_name(f"format-{number}.nbt") for number in (1, 2, 3))


def compiled(model, *args, kwargs=None, **options):
    return prepared(model, *args, kwargs=kwargs, **{"freeze": True, **options})[0]


def ranged(model, small, largest, **options):
    """Compiled for the range up to `largest`. Both are tuples of arguments."""
    fast = compile_model(model, Settings(**{"strict": True, "freeze": True, "max_plans": 2, **options}))
    controller = controller_of(fast)
    controller.save, controller.compilation.largest = save, (largest, {})
    controller.compilation.prepare(small, {})
    return fast


def opened(path):
    with safe_open(path, "pt") as file:
        return file.metadata(), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def description_of(path):
    return json.loads(opened(path)[0]["nbtune_model"])


def edited(source, target, edit=lambda description: None, **metadata):
    stored, tensors = opened(source)
    description = json.loads(stored["nbtune_model"])
    edit(description)
    text = json.dumps(description)
    checksum = hashlib.sha256(text.encode()).hexdigest()
    save_file(tensors, target, stored | {"nbtune_model": text, "nbtune_sha256": checksum} | metadata)
    return target


def row(description, op):
    return next(node for node in description["graph"]["nodes"] if node[0] == op)


def set_argument(description, op, name, value):
    next(pair for pair in row(description, op)[1] if pair[0] == name)[1] = value


class Sampled(torch.nn.Module):
    """The model in the sample of format 3, which has up to 3 rows of up to 12 ids."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.linspace(-2, 2, 40).sin().view(5, 8))
        self.register_buffer("long_calls", torch.zeros(()))

    def forward(self, ids):
        x = self.table[ids]
        if ids.shape[1] > 6:
            self.long_calls += 1
            x = x[:, ::2] / ids.shape[1]
        return {"mean": (x @ self.table.t()).softmax(1).amax(1) + x.mean() + self.long_calls, "last": ids[:, -1]}


def sample_call(device="cpu"):
    """What the sample of format 1 is called with."""
    image = torch.linspace(-1, 1, 2 * 3 * 4 * 4, device=device).view(2, 3, 4, 4)
    return (image,), {"extra": {"ids": torch.tensor([[3, 1], [0, 2]], device=device)}, "scale": 0.5}
