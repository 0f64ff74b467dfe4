"""A use of every row of the op table. Each case is the source of a function of the tensors in `operands`."""

import math

import torch
import torch.nn.functional as F

from tests.support import random

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 3.0, -3.0, math.inf, -math.inf, math.nan]
NAMES = "x, y, d, m, s, image, volume, i"


def operands(dtype, device):
    """`x` has special values, `y` has some of them, `d` is never zero, `m` is a mask and `s` has no dimensions."""
    x, y, d = (random((6, 20), dtype) for _ in range(3))
    y[2] = x[2]
    if dtype.is_floating_point:
        x[0, : len(SPECIAL)] = y[0, 3 : 3 + len(SPECIAL)] = y[1, : len(SPECIAL)] = torch.tensor(SPECIAL)
    d = torch.where(d == 0, torch.ones_like(d), d)
    rest = [random(shape, dtype) for shape in ((), (2, 4, 7, 6), (1, 2, 4, 5, 6))]
    return [t.to(device) for t in (x, y, d, random((6, 20), torch.bool), *rest, torch.randint(0, 6, (3, 5)))]


def function_of(case):
    return eval(f"lambda {NAMES}: {case}", {"torch": torch, "F": F, "aten": torch.ops.aten, "math": math})


def _cases(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


_UNARY = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc exp exp2 expm1 log log2 log10 log1p"
_UNARY += " sqrt rsqrt reciprocal sigmoid erfinv"

ARITHMETIC = _cases("""
    x + y; x + 3; x + 0.25; torch.add(x, y, alpha=2); aten.add.Scalar(x, 2); x + True; x + s; s + 1
    x - y; x - 7; torch.sub(x, y, alpha=3); aten.sub.Scalar(x, 2); 1 - x; aten.rsub.Tensor(x, y); -x
    x * y; x * 100; x * 0.1; aten.mul.Scalar(x, 3); x * m; x / d; x / 3; aten.div.Scalar(x, 2); 2 / d
    x // d; x // 3; x // -2.5; torch.div(x, d, rounding_mode="trunc"); torch.div(x, d, rounding_mode="floor")
    aten.div.Scalar_mode(x, 4, rounding_mode="floor"); x % d; x % 3; x % -4; torch.remainder(7, d)
    x.fmod(d); x.fmod(3); x**2; x**3; x**0; d**-1.0; x**0.5; x**-0.5; x**1.5; x**5; d.abs() ** y; 2 ** x.abs()
    x.abs(); x.sign(); x.floor(); x.ceil(); x.trunc(); x.round(); x.maximum(y); x.minimum(y)
    x.clamp(-1, 2); x.clamp(max=0.5); x.clamp(y, d); x.clamp_min(1); x.clamp_max(1); x.clamp_min(y); x.clamp_max(y)
    x.addcmul(y, d, value=2); x.addcdiv(y, d, value=0.5); d.lerp(d * 2, 0.3); d.lerp(d + 1, d)
""")
LOGIC = _cases("""
    x == y; x != y; x < y; x <= y; x > y; x >= y; x == 1; x != 0; x < 0.1; x <= 2.5; x > -1; x >= 3; x < s
    x & y; x | y; x ^ y; x & 5; x | 2; x ^ True; ~x; (x < y) ^ (s < d); (x > 0) & (y[0] > 0)
    x << y; x >> y; x * 1 << 3; x * 1 >> 70; x.bitwise_left_shift(y); x.bitwise_right_shift(y)
    (x * 1).bitwise_left_shift(1); (x * 1).bitwise_right_shift(1); x.fmax(y); x.fmin(y)
    x.logical_not(); x.logical_and(y); x.logical_or(m); x.logical_xor(y); x.isnan(); x.isinf(); x.isfinite()
    torch.where(m, x, y); torch.where(m, x, 2); torch.where(m, 0.5, x); x.masked_fill(m, 1); x.masked_fill(m, s)
    x.masked_fill(m, -math.inf); x.tril(); x.triu(2); x.tril(-1); torch.full_like(x, 1) * y
    torch.arange(20, device=x.device).to(x.dtype) * x; torch.arange(3, 43, 2, dtype=x.dtype, device=x.device) + x
    x.bool(); x.double(); x.half(); x.bfloat16(); x.float(); d.long(); d.int(); d.to(torch.int8)
""")
MATH = [f"x.{name}()" for name in _UNARY.split()] + _cases("""
    x.hypot(y); x.atan2(y)
    x.relu(); F.relu6(x); F.hardtanh(x); F.leaky_relu(x, 0.2); F.prelu(x, d[0]); F.threshold(x, 1, 5)
    F.silu(d); F.gelu(d); F.gelu(d, approximate="tanh"); F.mish(d); F.elu(x); F.selu(x); F.softplus(x, 2, 5)
    torch.ops.aten.gelu_backward(x, d); torch.ops.aten.gelu_backward(x, d, approximate="tanh")
    F.hardsigmoid(x); F.hardswish(d); F.logsigmoid(d); F.glu(d); x.nan_to_num(0, 9, -9)
""")
MOVES = _cases("""
    x.t().reshape(-1); image.permute(0, 2, 3, 1).contiguous(); x.roll(3, 1); x.roll(-7); image.roll((1, -2), (2, 3))
    x.flip(0, 1); x[:, None].expand(6, 2, 20).clone(); x[1:5, 3::4].clone(); x.repeat(2, 1, 2); x[-1].clone()
    (x * 7).unfold(1, 4, 3) * s; x.diagonal(1).clone(); torch.cat([x, y[:2], d]); torch.cat([x, m], -1)
    torch.stack(x.chunk(4, 1)); x.slice_scatter(y[:, :6], 1, 2, 20, 3); x.select_scatter(y[0], 0, -2)
    (x * 6).t() * s; (x[0] * y[0]).expand(6, 20) * d
    F.pad(x, (2, -3, 1, 0), value=1); F.pad(x, (3, 2), "reflect"); F.pad(x, (3, 2), "replicate")
    F.pad(image, (1, 2, 3, 0), "reflect"); F.pad(image, (1, 2, 3, 0), "replicate"); F.pad(image, [1] * 4, "circular")
    F.pad(volume, [1] * 6, "reflect"); F.pad(volume, [1] * 6, "replicate"); F.pixel_shuffle(image, 2)
    F.embedding(i, x); x.gather(0, i); x.index_select(1, i[0]); x[i - 6]; x[i, i[0]]; image[:, i % 4, :, i]
    x.index_copy(1, i[0, :1] + 2, y[:, :1]); x.index_put(((i[1, 0] + torch.arange(3, device=i.device)) % 6 - 6,), y[:3])
    x.index_put((m,), s); x.scatter(1, i.view(-1, 1)[:6], d); x.scatter(0, m[:1].long(), 1); F.one_hot(i, 7)
    x.long().index_add(0, i[0, :3] % 6, y[:3].long()); x.long().scatter_add(1, i.view(-1, 1)[:6], y.long())
    F.unfold(image, (3, 2), 2, 1, (1, 2)); x.repeat_interleave(3, 0)
    F.interpolate(x[None], 33); F.interpolate(image, scale_factor=2); F.interpolate(volume, (5, 3, 9))
    F.interpolate(x[None], 7, mode="nearest-exact"); F.interpolate(image, scale_factor=1.7, mode="nearest-exact")
    F.interpolate(volume, scale_factor=2, mode="nearest-exact")
""")
REDUCTIONS = _cases("""
    x.sum(1); d.sum(); image.sum((0, 2), keepdim=True); d.sum(0, dtype=torch.float32); d.mean(); image.mean((2, 3))
    x.amax(1); x.amin(0); d.max(); d.min(); x.argmax(1); x.argmin(0); d.argmax(); y.max(1)[1]; y.min(0)[0]
    x.any(); x.any(1); x.all(); x.all(0); d.var(1); d.std(0, correction=0); (d + 100).var(); d.norm(dim=1)
    d.norm(1, 0); x.norm(math.inf, 1); x.norm(0, 1); d.norm(3); x.softmax(1); image.softmax(1); d.log_softmax(0)
    x.cumsum(1); m.cumsum(0); d.cumprod(0); d.prod(0); d[:2, :3].prod(); image.any((0, 2)); image.all((1, 3))
    aten._safe_softmax(x.masked_fill(m[:, :1], -math.inf), 1); torch._weight_norm(d, d[:, :1], 0)
    x.abs().sort(stable=True)[1]; F.embedding_bag(i, d)
    F.cross_entropy(d[:5], i[0], ignore_index=2)
    d.logsumexp(1); F.layer_norm(d, [20], d[0], d[1]); F.layer_norm(image, [7, 6]); F.rms_norm(d, [20], d[0])
    F.group_norm(image, 2, d[0, :4], d[1, :4]); F.normalize(d); F.adaptive_avg_pool2d(image, 1)
    F.batch_norm(image, d[0, :4], d[1, :4].abs(), d[2, :4], d[3, :4]); F.instance_norm(image)
""")
WINDOWS = _cases("""
    F.max_pool2d(image, 3, 2, 1); F.max_pool2d(image, 2, ceil_mode=True, dilation=2); F.max_pool3d(volume, 2)
    F.max_pool1d(x, 3, 2); F.avg_pool1d(d, 3, 2, 1); F.avg_pool2d(image, 3, 2, 1, True, False)
    F.avg_pool2d(image, 2, divisor_override=3); F.avg_pool3d(volume, 2, 1, 1); F.adaptive_avg_pool1d(d, 7)
    F.adaptive_avg_pool2d(image, (3, 4)); F.adaptive_avg_pool3d(volume, 2); F.interpolate(d[None], 31, mode="linear")
    F.interpolate(image, scale_factor=2, mode="bilinear"); F.interpolate(volume, 3, mode="trilinear")
    F.adaptive_max_pool2d(image, (3, 4)); F.adaptive_max_pool1d(x, 1); F.interpolate(image, (9, 5), mode="bicubic")
    F.interpolate(image, (9, 4), mode="bilinear", align_corners=True)
    F.grid_sample(image, d.view(2, 5, 6, 2) / 3, align_corners=False)
    F.conv2d(image, d[:4, :9].reshape(4, 1, 3, 3), d[5, :4], 2, 1, groups=4)
""")
GEMMS = _cases("""
    (d @ d.t()).relu(); F.linear(d, d[:5], d[0, :5]).relu(); (image @ image.mT).relu()
    torch._grouped_mm((d[:4, :8] + 1).bfloat16(), d[:4, :8].repeat(1, 2, 1).bfloat16(), d.new_full([1], 4).int())
    torch.ops.nbtune.grouped_mm(d[:4, :5] + 1, d[:5, :7].repeat(2, 1, 1), d.new_full([2], 1).int())
    F.conv2d(image, d[:5, :16].reshape(5, 4, 2, 2), d[0, :5], 2, 1).relu()
    F.scaled_dot_product_attention(image, image * 0.5, image, is_causal=True)
""")

FAMILIES = {
    "arithmetic": ARITHMETIC,
    "logic": LOGIC,
    "math": MATH,
    "moves": MOVES,
    "reductions": REDUCTIONS,
    "windows": WINDOWS,
}
