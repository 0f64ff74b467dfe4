"""Expressions for each rule. In a sequence, `x` is [batch, length, 8]. In an image, it is [batch, 4, height, width]."""

import math

import torch
import torch.nn.functional as F


def fixed(x, *shape):
    """Stands for a weight."""
    return torch.arange(math.prod(shape), device=x.device, dtype=x.dtype).sin().view(shape)


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def steps(x, dim):
    return torch.arange(x.size(dim), device=x.device)


def picks(x, count):
    """An index below `count` for each row. In the padding it is out of range."""
    return (x[..., 0].abs() * 1000).long() % count + x[..., 0].isnan() * (1 << 20)


def trained_norm(x):
    mean, variance = fixed(x, 4), fixed(x, 4) + 2
    return F.batch_norm(x, mean, variance, fixed(x, 4), fixed(x, 4), training=True), mean, variance


def assigned(x, place, value):
    x = x.clone()
    x[place] = value
    return x


attend = F.scaled_dot_product_attention

SEQUENCES = {
    "reshapes": """
        F.linear(x, fixed(x, 8, 8)).relu()
        x.flatten(0, 1).exp()
        x.reshape(x.size(1), x.size(0), 8)
        x.flatten(0, 1).softmax(0)
        x[:, -1]
        x[:, 1:] - x[:, :-1]
        torch.cat([x, x[:, :1], x * 2], 1)
        x.repeat(2, 2, 1)
        x + fixed(x, 20, 8)[(20 - x.size(1)) // 2 :][: x.size(1)]
        torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * 2)
    """,
    "products": """
        x.mT @ x
        (x @ x.mT).softmax(-1) @ x
        attend(heads(x), heads(x), heads(x))
        attend(heads(x), heads(x), heads(x), (x[:, :, 0] > -1)[:, None, None, :])
        attend(heads(x), heads(x), heads(x), is_causal=True)
        attend(heads(x), heads(x), heads(x), steps(x, 1)[:, None] >= steps(x, 1))
        torch.addmm(x[0], x[1], fixed(x, 8, 8), beta=x.size(0), alpha=x.size(1))
    """,
    "numbers": """
        x / x.size(1) ** 0.5 + x.size(0)
        torch.addcmul(x, x, x, value=x.size(1))
        F.leaky_relu(x, 1 / x.size(1))
        x.clamp(max=x.size(0) / 4).lerp(x, 1 / x.size(1))
        x.masked_fill(x > 0, x.size(1))
    """,
    "reductions": """
        x.mean(1)
        x.amax((0, 1))
        x.cumsum(1)
        x.cummax(1)
        x.var(1)
        torch.var_mean(x, (0, 1), correction=0)
        x.std()
        x.norm(dim=1)
        torch.linalg.vector_norm(x, -math.inf, 1)
        F.layer_norm(x, x.shape[1:])
        F.binary_cross_entropy(x.sigmoid(), x.cos().abs())
        F.cross_entropy(x.flatten(0, 1), picks(x, 8).flatten())
    """,
    "orders": """
        x.argmax()
        x.flatten(0, 1).min(0)
        (x - math.inf).argmax(1)
        x.sort(1)
        x.log().sort(dim=1, stable=True)
        x.topk(2, 1)
        (x - math.inf).topk(2, 1)[1] < x.size(1)
        torch.searchsorted(x[..., 0].sort()[0], x[:, 0].contiguous())
    """,
    "shifts": """
        x.flip(1, 2)
        x.roll((1, -2), (0, 1))
        x.roll(3)
        F.pad(x, (0, 0, 1, -x.size(1) % 4), value=2)
        F.pad(x, (0, 0, x.size(0), 1))
        F.pad(x.mT, (2, 1), "reflect")
        F.pad(x.mT, (1, x.size(0)), "replicate")
        assigned(x, (slice(None), -1), 3)
        assigned(x, (slice(None), slice(1, -1)), x[:, 2:])
        x.unfold(1, 2, 2) * 2
        (x @ x.mT).diagonal(1, 1, 2) * 2
    """,
    "lookups": """
        F.embedding(picks(x, 5), fixed(x, 5, 8))
        x[:, (x[0, :, 0] > 0).long() - 1]
        x[steps(x, 0), picks(x[:, 0], x.size(1))]
        x.index_select(1, picks(x[0], x.size(1)))
        F.embedding_bag(picks(x, 5), fixed(x, 5, 8), mode="mean")
        x.index_add(1, picks(x[0], x.size(1)), x)
        fixed(x, 20, 8).index_copy(0, steps(x, 1) + 2, x[0])
        x.scatter(2, picks(x, 8)[..., None], 5.0)
        x.scatter(1, steps(x, 1).flip(0)[None, :, None].expand_as(x), x)
        x.scatter_add(1, picks(x, 2)[..., None], x)
        x.scatter_reduce(1, picks(x, 2)[..., None], x, "amax", include_self=False)
        fixed(x, 5, 8).index_put((picks(x, 5),), x, accumulate=True)
        assigned(x, (steps(x, 0), picks(x[:, 0], 3)), x[:, 0] * 2)
        assigned(x, x > 0, 0.5)
    """,
    "batches": """
        torch.fft.rfft(x).abs()
        x.median(-1)[0]
        torch.linalg.inv(x.mT @ x + 9 * torch.eye(8, device=x.device))
    """,
}

IMAGES = {
    "convolutions": """
        F.conv2d(x, fixed(x, 6, 4, 3, 3), fixed(x, 6), padding=1)
        F.conv2d(x, fixed(x, 4, 1, 3, 3), None, 2, 2, 2, groups=4)
        F.conv2d(x, fixed(x, 4, 4, 2, 2), stride=2)
        F.conv1d(x.flatten(2), fixed(x, 4, 2, 3), padding=1, groups=2)
        F.conv_transpose2d(x, fixed(x, 4, 2, 3, 3), None, 2, 1, 1)
        F.unfold(x, 2, padding=1)
    """,
    "pools": """
        F.max_pool2d(x, 3, 2, 1, return_indices=True)
        F.max_pool2d(x, 2, ceil_mode=True)
        F.avg_pool2d(x, 3, 2, 1)
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
        F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1)
        F.adaptive_avg_pool2d(x, (2, 3))
        F.adaptive_max_pool2d(x, 2)
    """,
    "norms": """
        F.batch_norm(x, fixed(x, 4), fixed(x, 4) + 2)
        trained_norm(x)
        F.group_norm(x, 2, fixed(x, 4), fixed(x, 4))
        F.instance_norm(x, weight=fixed(x, 4))
        F.cross_entropy(x, picks(x.movedim(1, -1), 4))
    """,
    "resizing": """
        F.interpolate(x, scale_factor=2)
        F.interpolate(x, (x.size(2) * 2 - 1, 5))
        F.interpolate(x, scale_factor=1.5, mode="nearest-exact")
        F.interpolate(x, scale_factor=2, mode="bilinear")
        F.interpolate(x, (4, x.size(3) + 3), mode="bilinear", align_corners=True)
        F.interpolate(x, (5, 6), mode="bicubic")
        F.pixel_shuffle(x, 2)
        F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False)
        F.grid_sample(x, x[:, :2].movedim(1, -1), padding_mode="border", align_corners=True)
    """,
}


def lines_of(text):
    return [line.strip() for line in text.strip().splitlines()]


def function_of(lines):
    """It returns a flat list of all that the lines give."""
    function = eval(f"lambda x: [{', '.join(lines)}]")
    return lambda x: [part for each in function(x) for part in ([each] if torch.is_tensor(each) else each)]
