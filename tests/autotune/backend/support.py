import torch
from torch import nn

from nbtune.backend import backend


def compiled(model, dynamic=None, fullgraph=False, **options):
    options = {"strict": True, "executor": "auto", **options}
    return torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options)


def make_net():
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()).eval()


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
