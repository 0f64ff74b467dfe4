"""Attention, convolution and resampling behave as in eager."""

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close


def test_fully_masked_attention_rows(compiled, device):
    """A fully masked row gives what eager gives: NaN for -inf, a mean for a finite fill, zeros for SDPA."""

    def model(q, k, v, keep):
        scores = q @ k.transpose(-1, -2) / 8**0.5
        hard = scores.masked_fill(~keep, float("-inf")).softmax(-1) @ v
        soft = scores.masked_fill(~keep, torch.finfo(scores.dtype).min).softmax(-1) @ v
        return hard, soft, functional.scaled_dot_product_attention(q, k, v, attn_mask=keep)

    def qkv():
        return tuple(torch.randn(1, 2, 6, 8, device=device) for _ in range(3))

    fast = compiled(model, (*qkv(), torch.ones(6, 6, dtype=torch.bool, device=device)))
    for row in (0, 3, 5):
        keep = torch.ones(6, 6, dtype=torch.bool, device=device).triu()
        keep[row] = False
        args = (*qkv(), keep)
        assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_attention_lookalikes(compiled, device):
    """matmul-softmax-matmul keeps its own softmax axis and scale, and its weights if they are returned."""

    def model(q, k, v):
        over_queries = (q @ k.transpose(-2, -1)).div(2.0).softmax(-2) @ v
        odd_scale = (k @ q.transpose(-2, -1)).mul(0.9).softmax(-1) @ v
        weights = (q @ v.transpose(-2, -1)).div(8**0.5).softmax(-1)
        return over_queries, odd_scale, weights @ k, weights

    def make():
        return tuple(torch.randn(2, 2, 5, 8, device=device) for _ in range(3))

    fast = compiled(model, make())
    for _ in range(3):
        args = make()
        assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-4)


def test_conv_bn_with_missing_parts(compiled, device):
    """conv + BN is right with no conv bias, no BN affine, a large eps, or no running statistics."""
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1, bias=False),
        nn.BatchNorm2d(4, affine=False, eps=0.3),
        nn.Tanh(),
        nn.Conv2d(4, 3, 2),
        nn.BatchNorm2d(3, track_running_stats=False),
    )
    for t in (model[1].running_mean, model[1].running_var, model[4].weight, model[4].bias):
        t.uniform_(0.2, 0.8)
    model.to(device).eval()
    fast = compiled(model, (torch.randn(2, 2, 5, 5, device=device),))
    for spread in (1, 2, 3):
        x = torch.randn(2, 2, 5, 5, device=device) * spread
        assert_close(fast(x), model(x), rtol=2e-4, atol=2e-4)


def test_conv_padding_modes(compiled, device):
    """Circular, reflect, replicate and lopsided 'same' padding all hold, on the right axes."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(
                [
                    nn.Conv2d(2, 2, (2, 4), padding="same", padding_mode="circular"),
                    nn.Conv2d(2, 2, 3, padding=(2, 1), padding_mode="reflect"),
                    nn.Conv2d(2, 2, 3, padding=(0, 2), stride=2, padding_mode="replicate"),
                    nn.Conv2d(2, 2, (4, 3), padding="same"),
                ]
            )

        def forward(self, x):
            return [conv(x + 1) for conv in self.convs]

    model = Net().to(device).eval()
    fast = compiled(model, (torch.randn(1, 2, 5, 6, device=device),))
    for _ in range(3):
        x = torch.randn(1, 2, 5, 6, device=device)
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_interpolate_variants(compiled, device):
    """Each interpolation mode samples where eager does, with fractional scales and an output of size 1."""

    def model(x):  # no nearest sample falls on a pixel border, so index rounding cannot matter
        return (
            functional.interpolate(x, scale_factor=1.7, mode="nearest"),
            functional.interpolate(x, size=(7, 9), mode="nearest-exact"),
            functional.interpolate(x, scale_factor=1.7, mode="bilinear"),
            functional.interpolate(x, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
            functional.interpolate(x, size=(1, 4), mode="bilinear"),
            functional.interpolate(x, size=(1, 9), mode="bilinear", align_corners=True),
            functional.interpolate(x, size=(6, 4), mode="bicubic"),
            functional.interpolate(x, size=(2, 3), mode="bilinear", antialias=True),
        )

    fast = compiled(model, (torch.randn(1, 2, 5, 7, device=device),))
    for _ in range(3):
        x = torch.randn(1, 2, 5, 7, device=device)
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_shifted_windows(compiled, device):
    """pad, roll, window partition and the way back put every element where eager does, at two sizes."""

    def model(x):
        n, height, width, c = x.shape
        y = functional.pad(x, (0, 0, 0, -width % 3, 0, -height % 3)).roll((-1, -2), (1, 2))
        rows, columns = y.shape[1] // 3, y.shape[2] // 3
        tiles = y.view(n, rows, 3, columns, 3, c).transpose(2, 3).reshape(-1, 9, c)
        tiles = tiles * tiles.softmax(1)
        y = tiles.view(n, rows, columns, 3, 3, c).transpose(2, 3).reshape(n, rows * 3, columns * 3, c)
        return x + y.roll((1, 2), (1, 2))[:, :height, :width], x.roll(-17, -2)

    fast = compiled(model, (torch.randn(2, 5, 7, 2, device=device),))
    for height, width in [(5, 7), (5, 7), (5, 7), (6, 4)]:
        x = torch.randn(2, height, width, 2, device=device)
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
