"""Strides, offsets and sizes behave as in eager."""

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close


def test_input_strides_change(compiled, device):
    """An input of the example's shape but other strides (channels_last, transposed, stepped) is read right."""
    model = nn.Sequential(nn.SiLU(), nn.Conv2d(3, 4, 1), nn.Flatten(2), nn.Softmax(-1)).to(device).eval()
    fast = compiled(model, (torch.randn(2, 3, 4, 5, device=device),))
    for x in (
        torch.randn(2, 3, 4, 5, device=device),
        torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last),
        torch.randn(2, 3, 5, 4, device=device).transpose(2, 3),
        torch.randn(2, 3, 4, 10, device=device)[..., ::2],
        torch.randn(2, 3, 4, 5, device=device),
    ):
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)


def test_offset_view_is_read_and_written(compiled, device):
    """A slice at an unaligned storage offset is read there, written there, and its neighbours are untouched."""

    def model(x):
        x.mul_(2).add_(1)
        return x.sum(1)

    fast = compiled(model, (torch.randn(4, 16, device=device),))
    for start in (0, 1, 7, 16):
        mine = torch.randn(96, device=device)
        theirs = mine.clone()
        got = fast(mine[start : start + 64].view(4, 16))
        assert_close(got, model(theirs[start : start + 64].view(4, 16)), rtol=1e-4, atol=1e-4)
        assert_close(mine, theirs)


def test_output_strides_match(compiled, device):
    """Outputs have eager's strides, so a .view() that works on the eager result works on the compiled one."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 8, 3)

        def forward(self, x):
            last = x.contiguous(memory_format=torch.channels_last)
            turned = x[0, 0].t()
            return self.conv(x).relu(), last.sigmoid(), turned + 1, turned.contiguous(), turned // 0.5

    model = Net().to(device).eval()
    fast = compiled(model, (torch.randn(2, 4, 5, 6, device=device),))
    for _ in range(3):
        x = torch.randn(2, 4, 5, 6, device=device)
        got, want = fast(x), model(x)
        assert_close(got, want, rtol=1e-4, atol=1e-4)
        assert [t.stride() for t in got] == [t.stride() for t in want]


def test_zero_size_tensors(compiled, device):
    """Empty tensors pass through cat, pointwise ops, matmul and reductions, which return their identity."""

    def model(past, fresh, none):
        joined = torch.cat([past, fresh], -2) * 2
        return joined, none.exp(), none.sum(0) + fresh[0, 0], none.prod(0), none.sum(1), none.t() @ none

    def make(past_shape):
        return tuple(torch.randn(s, device=device) for s in [past_shape, (2, 3, 4), (0, 4)])

    fast = compiled(model, make((0,)))
    for past_shape in [(0,), (0,), (0,), (2, 0, 4), (2, 1, 4)]:
        args = make(past_shape)
        assert_close(fast(*args), model(*args))


def test_zero_dim_tensors(compiled, device):
    """0-dim tensors reduce and stay 0-dim, and a 0-dim CPU argument is read anew on every call."""

    def model(x, s, host):
        return s.mean(-1), s.softmax(0), s.cumsum(0), (x * s).sum(), x * host

    def make():
        return torch.randn(7, device=device), torch.randn((), device=device), torch.randn(())

    fast = compiled(model, make())
    for _ in range(4):
        args = make()
        assert_close(fast(*args), model(*args), rtol=1e-5, atol=1e-5)


def test_batch_and_resolution_change(compiled, device):
    """Other batch sizes and resolutions work, also with the same element count or down another size branch."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Conv2d(2, 2, 3, stride=2, padding=1)

        def forward(self, x):
            up = functional.interpolate(self.down(x).relu(), scale_factor=2.0)
            if up.shape != x.shape:
                up = up[:, :, : x.shape[2], : x.shape[3]]
            return (x + up).flatten(1).softmax(1) * x.shape[0]

    model = Net().to(device).eval()
    fast = compiled(model, (torch.randn(1, 2, 4, 6, device=device),))
    for n, height, width in [(1, 4, 6), (3, 4, 6), (1, 6, 4), (2, 5, 3), (1, 4, 6), (3, 4, 6)]:
        x = torch.randn(n, 2, height, width, device=device)
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-6)
