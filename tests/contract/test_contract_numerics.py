"""Types, rounding and special values behave as in eager."""

import torch
from torch.nn import functional
from torch.testing import assert_close


def test_scalar_type_promotion(compiled, device):
    """Python scalars, 0-dim tensors and constants made from sizes promote as in eager."""

    def model(n, h):
        width = torch.tensor(h.shape[1], dtype=torch.float32, device=h.device)
        return (
            n.clamp(min=0.5),  # int with a float bound -> float32
            n / 4,  # true division -> float32
            n.to(torch.int32) + 7,  # stays int32
            torch.where(n > 0, n, 0.25),  # float32
            (h * 1.5 + 1).relu(),  # stays float16
            h * (width + 9).rsqrt(),  # a 0-dim float32 does not widen float16
            h + n,  # float16 wins over int64
            h + width.reshape(1),  # a 1-dim float32 does widen
        )

    def make():
        return torch.randint(-9, 10, (3, 7), device=device), torch.randn(3, 7, device=device).half()

    fast = compiled(model, make())
    for _ in range(3):
        args = make()
        assert_close(fast(*args), model(*args), rtol=2e-3, atol=4e-3)


def test_floor_divide_negative(compiled, device):
    """Integer // and % round toward minus infinity; trunc division and fmod round toward zero."""

    def model(a, b):
        return a // b, a % b, a // -3, a % 4, torch.div(a, b, rounding_mode="trunc"), torch.fmod(a, b)

    fast = compiled(model, (torch.randint(1, 30, (6, 5), device=device), torch.randint(1, 6, (5,), device=device)))
    for shift in (15, 22, 9):
        a = torch.arange(30, device=device).reshape(6, 5) - shift
        b = torch.tensor([-7, -2, 1, 3, 5], device=device).roll(shift)
        assert_close(fast(a, b), model(a, b), rtol=0, atol=0)


def test_wide_constants_stay_wide(compiled, device):
    """float64 and int64 arithmetic is not done with 32-bit literals or 32-bit index values."""

    def model(d, n):
        position = torch.arange(n.shape[0], device=n.device)
        return d * 0.1 + 1 / 3, d * 1e60, position * 900_000_007 + n, (n + 2**41) // 3

    def make():
        return torch.rand(9, dtype=torch.float64, device=device) + 1, torch.randint(0, 99, (9,), device=device)

    fast = compiled(model, make())
    for _ in range(3):
        args = make()
        got, want = fast(*args), model(*args)
        assert_close(got[:2], want[:2], rtol=1e-13, atol=0)
        assert_close(got[2:], want[2:], rtol=0, atol=0)


def test_explicit_downcast_rounds(compiled, device):
    """A cast the user wrote (float32 -> float16 -> float32) really rounds, even inside a fused kernel."""

    def model(x):
        coarse = x.half().float()
        return coarse, x - coarse

    fast = compiled(model, (torch.randn(4, 9, device=device),))
    for _ in range(3):
        x = torch.randn(4, 9, device=device) * 50
        assert_close(fast(x), model(x), rtol=0, atol=0)


def test_nan_propagates(compiled, device):
    """NaN survives relu, clamp, maximum, amax, max pooling and x * 0, and argmax points at it."""

    def model(x, y):
        pointwise = x.relu(), x.clamp(-1, 1), torch.maximum(x, y), torch.minimum(y, x), x * 0
        return *pointwise, x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), functional.max_pool2d(x[None], 2)

    fast = compiled(model, (torch.randn(4, 10, device=device), torch.randn(4, 10, device=device)))
    for column in (0, 4, 9):
        x, y = torch.randn(4, 10, device=device), torch.randn(4, 10, device=device)
        x[1, column], x[2, 3], y[3, column] = float("nan"), float("inf"), float("nan")
        assert_close(fast(x, y), model(x, y), rtol=0, atol=0, equal_nan=True)


def test_argmax_logical_first_index(compiled, device):
    """argmax counts positions in logical order, not memory order, and takes the first of equal values."""

    def model(x):
        y = x.permute(2, 0, 1) * 2
        return y.argmax(), y.argmin(), y.argmax(0), x.clamp(max=-100).argmax(2)

    def make():
        x = torch.randint(-3, 0, (3, 4, 5), device=device).float()
        x[1, 2, 3], x[2, 1, 1] = 9, -9
        return x

    fast = compiled(model, (make(),))
    for _ in range(3):
        x = make()
        assert_close(fast(x), model(x), rtol=0, atol=0)


def test_alpha_and_beta_survive_fusion(compiled, device):
    """alpha and beta of addmm, add and sub are honoured, and beta=0 ignores a NaN bias."""

    def model(c, a, b, junk):
        return (
            torch.addmm(c, a, b, beta=-0.3, alpha=1.7).tanh(),
            torch.add(a @ b, c, alpha=4).relu(),
            torch.sub(c, a @ b, alpha=0.2),
            torch.addmm(junk, a, b, beta=0) + 1,
        )

    def make():
        c, a, b = (torch.randn(s, device=device) for s in [(6,), (5, 7), (7, 6)])
        return c, a, b, torch.full((5, 6), float("nan"), device=device)

    fast = compiled(model, make())
    for _ in range(3):
        args = make()
        assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-4)


def test_variance_with_large_mean(compiled, device):
    """var, layer_norm and group_norm stay accurate when the mean is a thousand standard deviations."""

    def model(x):
        return x.var(-1), x.std(-1, correction=0), functional.layer_norm(x, (50,)), functional.group_norm(x, 2)

    fast = compiled(model, (torch.randn(2, 4, 50, device=device),))
    for mean in (1000.0, -1200.0, 900.0):
        x = torch.randn(2, 4, 50, device=device) + mean
        assert_close(fast(x), tuple(t.float() for t in model(x.double())), rtol=3e-3, atol=3e-3)


def test_randomness_is_fresh(compiled, device):
    """Dropout draws anew per call and per call site, once per site, and follows manual_seed (any stream)."""

    def model(x):
        first, second = functional.dropout(x, 0.25, True), functional.dropout(x, 0.25, True)
        return first, second, first.sum(0)

    fast = compiled(model, (torch.rand(32, 32, device=device) + 1,))
    masks = []
    for _ in range(4):
        x = torch.rand(32, 32, device=device) + 1
        first, second, total = fast(x)
        assert_close(total, first.sum(0), rtol=1e-4, atol=1e-4)
        for out in (first, second):
            kept = out != 0
            assert_close(out, kept * x / 0.75)
            assert 0.67 < kept.float().mean() < 0.83
            assert not any(torch.equal(kept, old) for old in masks), "a mask was reused"
            masks.append(kept)
    repeats = []
    for _ in range(2):
        torch.manual_seed(31)
        repeats.append(fast(x)[0].clone())
    assert_close(repeats[0], repeats[1], rtol=0, atol=0)
