"""The rule of each backward op, by the gradients of padded calls."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.compiler.engine.support import Formula
from tests.compiler.padding.training import check_training

attend = F.scaled_dot_product_attention


def heads(x):
    return x.unflatten(-1, (2, 8)).transpose(1, 2)


def ids(x):
    return (x[..., 0] > 0).long() * 3 + (x[..., 1] > 0).long()


def attention(self, x):
    query, key, value = heads(x), heads(x * 0.5), heads(x.sin())
    return [
        attend(query, key, value, is_causal=True),
        attend(query[:, :, 1:], key, value, is_causal=True),
        attend(query, key[:, :1], value[:, :1], enable_gqa=True),
        attend(query, key, value, (x[:, None, None, :, 0] > -1), dropout_p=0.25),
        attend(query, key, value, x[0, :, :1] * x[0, :, 1]),
        checkpoint(lambda x: attend(heads(x), heads(x), heads(x.cos())).sin(), x, use_reentrant=False),
    ]


def layers(self, x):
    return [
        self.words(ids(x)),
        self.counted(ids(x).flatten()),
        self.layer_norm(x.flatten(0, 1)),
        F.layer_norm(x, x.shape[1:]),
        self.batch_norm(x.flatten(0, 1)),
        self.frozen(x.flatten(0, 1)),
        x[:, -1],
        x[:, 1:] * x[:, :-1],
        x.unfold(1, 2, 1).sin().sum(-1),
        F.cross_entropy(x.transpose(1, 2), ids(x)),
        F.binary_cross_entropy(x.sigmoid(), x.detach().cos().sigmoid()),
        x.diagonal(1) * 2,
        x.size(1) * 2,
    ]


def draws(self, x):
    chances = x.detach().sigmoid()
    noise = [torch.rand_like(x), torch.randn(x.shape, device=x.device), torch.bernoulli(chances), torch.normal(chances)]
    return [F.dropout(x.flatten(0, 1), 0.3), torch.multinomial(chances.flatten(0, 1), 2), *(x * each for each in noise)]


def windows(self, x):
    return [
        self.group_norm(self.transposed(self.grouped(x))),
        F.max_pool2d(x, 3, 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.adaptive_avg_pool2d(x, (3, 2)),
    ]


def resizing(self, x):
    return [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, size=(5, 6)),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, size=(5, 6), mode="bicubic", align_corners=True),
        F.pad(x, (1, 2, 2, 1), mode="reflect"),
        F.pad(x, (1, 2, 2, 1), mode="replicate"),
    ]


def parts_of(formula):
    if formula is windows:
        grouped, transposed = nn.Conv2d(4, 4, 3, 2, 2, dilation=2, groups=2), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)
        return {"grouped": grouped, "transposed": transposed, "group_norm": nn.GroupNorm(2, 4)}
    tables = {"words": nn.Embedding(5, 4, padding_idx=1), "counted": nn.Embedding(5, 4, scale_grad_by_freq=True)}
    norms = {"layer_norm": nn.LayerNorm(16), "batch_norm": nn.BatchNorm1d(16), "frozen": nn.BatchNorm1d(16).eval()}
    return tables | norms if formula is layers else {}


@pytest.mark.parametrize("formula", [attention, layers, draws])
def test_sequences(formula, device):
    def make(batch, length):
        return [torch.randn(batch, length, 16, device=device, requires_grad=True)]

    check_training(Formula(formula, **parts_of(formula)).to(device), make, (4, 16), (3, 7), (2, 16), (4, 3))


@pytest.mark.parametrize("formula", [windows, resizing])
def test_images(formula, device, monkeypatch):
    def make(batch, height, width):
        return [torch.randn(batch, 4, height, width, device=device, requires_grad=True)]

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    check_training(Formula(formula, **parts_of(formula)).to(device), make, (4, 16, 16), (3, 9, 11), (2, 16, 7))
