"""Steps that move the elements of a (2, 24, 4, 6) tensor about and keep its shape, to be chained."""

import torch
import torch.nn.functional as F

SHAPE = (2, 24, 4, 6)


def channel_shuffle(x):
    return x.reshape(2, 3, 8, 4, 6).transpose(1, 2).reshape(SHAPE)


def scramble(x):
    """No size divides another's stride, so no division cancels."""
    return x.reshape(9, 2, 16, 4).permute(2, 0, 3, 1).reshape(SHAPE)


def roll(x):
    return x.roll((5, 1), (1, 3))


def flat_roll_and_flip(x):
    return x.roll(7).flip(1, 3)


def pixel_shuffle(x):
    return F.pixel_unshuffle(F.pixel_shuffle(x, 2).transpose(2, 3), 2).reshape(SHAPE)


def swap_halves(x):
    return torch.cat([x[:, 7:], x[:, :7]], 1)


def double_and_slice(x):
    """One operand is read at two positions."""
    return torch.cat([x, x], 1)[:, 5:29]


def interleave(x):
    return torch.stack(x.chunk(2, 1), 2).reshape(SHAPE)


def repeat_and_stride(x):
    return x.repeat(1, 5, 1, 1)[:, 1::5]


def pad(x):
    """Each crops what the one before added, and has no view."""
    return F.pad(F.pad(x, (1, -1)), (-1, 1), value=2.0)


def reflect(x):
    return scramble(F.pad(x, (1, 0, 0, 1), mode="reflect")[:, :, 1:, :6])


def wrap(x):
    return F.pad(x, (1, 0, 1, 0), mode="circular")[:, :, :4, :6]


def resize(x):
    return F.interpolate(x, size=(7, 9))[:, :, 2:6, 1:7]


def overwrite(x):
    return x.slice_scatter(x.flip(1)[:, :12], 1, 0, 24, 2)


def look_up(x):
    return scramble(x[:, torch.arange(24, device=x.device) * 5 % 24])


def blend(x):
    return torch.maximum(channel_shuffle(x), x.roll(1, 3) - 1)


_MOVES = [
    channel_shuffle, scramble, roll, flat_roll_and_flip, pixel_shuffle, swap_halves, double_and_slice, interleave,
    repeat_and_stride, pad, reflect, wrap, resize, overwrite, look_up, blend,
]  # fmt: skip
STEPS = {move.__name__: [move] for move in _MOVES} | {"mixed": _MOVES}


def chain(name, length, between=None):
    def run(x):
        for number in range(length):
            x = STEPS[name][number % len(STEPS[name])](x)
            x = between(x) if between else x
        return x

    return run
