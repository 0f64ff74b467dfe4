"""Compiles without timing, and edits a saved file as someone who knows the format could."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tests.compiler.frontend.support import prepared

SAMPLE, SAMPLE_2 = (Path(__file__).with_name(f"format-{number}.nbt") for number in (1, 2))


def compiled(model, *args, kwargs=None, **options):
    return prepared(model, *args, kwargs=kwargs, **{"freeze": True, **options})[0]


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


def sample_call(device="cpu"):
    """What the sample of format 1 is called with."""
    image = torch.linspace(-1, 1, 2 * 3 * 4 * 4, device=device).view(2, 3, 4, 4)
    return (image,), {"extra": {"ids": torch.tensor([[3, 1], [0, 2]], device=device)}, "scale": 0.5}
