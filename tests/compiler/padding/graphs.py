"""Draws random programs whose sizes vary, as Python source, so that one that fails can be read and run."""

import warnings
from random import Random

import torch
import torch.nn.functional as F

from tests.compiler.padding.cases import assigned, fixed

NAMESPACE = {"torch": torch, "F": F, "fixed": fixed, "assigned": assigned}
_MOST_ELEMENTS = 20_000
_UNARY = (
    "{0}.relu()", "{0}.tanh()", "{0} * 2 + 1", "F.gelu({0})", "{0}.contiguous()", "{0}.clamp(-1, 2)", "{0}.tril()",
    "{0} + torch.ones_like({0})", "{0} / {0}.size(-1)", "{0} + {0}.numel() ** -0.5", "{0}.triu({0}.size(0) - 2)",
    "{0} * torch.arange({0}.size(-1), device={0}.device).cos()",
)  # fmt: skip


class Drawing:
    """Grows a program line by line. A line is dropped if eager rejects it at any of `calls`.

    Each call is a tuple of the sizes that vary. The first is the bucket's, and the second differs from it in all.
    With `smooth`, every value is a float that has a gradient.
    """

    def __init__(self, seed, smooth=False):
        self.rng = rng = Random(seed)
        largest = [rng.choice((4, 6, 8, 12, 16)) for _ in range(rng.randint(1, 3))]
        self.calls = [tuple(largest), tuple(rng.randint(size // 2, size - 1) for size in largest)]
        self.calls += [tuple(rng.choice((1, size, rng.randint(2, size))) for size in largest) for _ in range(3)]
        shape = [*(f"s{place}" for place in range(len(largest))), *rng.sample((2, 3, 4, 5, 8), rng.randint(0, 2))]
        rng.shuffle(shape)
        others = [shape[rng.randrange(len(shape)) // 2 :] for _ in range(rng.randint(0, 1))]
        self.inputs = [(each, self.order(len(each))) for each in (shape, *others)]
        self.lines = []
        self.values = [
            {f"x{place}": each for place, each in enumerate(self.make_inputs(sizes, "cpu"))} for sizes in self.calls[:2]
        ]
        kinds = [self.unary, self.binary, self.view, self.view, self.move, self.reduce] * 2
        kinds += [self.gemm, self.convolve, self.window, self.attend, self.update, *([] if smooth else [self.compare])]
        wanted = rng.randint(2, 7)
        for _ in range(50):
            if len(self.lines) < wanted:
                self.add(rng.choice(kinds)(self.pick()))
        computed = [name for name in self.values[0] if name[0] == "v"]
        unread = [name for name in computed if not any(name in line.partition("=")[2] for line in self.lines)]
        self.outputs = [name for name in computed if name in unread or rng.random() < 0.15]

    @property
    def source(self):
        names = ", ".join(f"x{place}" for place in range(len(self.inputs)))
        return "\n    ".join([f"def program({names}):", *self.lines, f"return [{', '.join(self.outputs)}]"])

    @property
    def program(self):
        exec(self.source, namespace := dict(NAMESPACE))
        return namespace["program"]

    def __str__(self):
        return f"{self.source}\ninputs: {self.inputs}\ncalls: {self.calls}"

    def order(self, rank):
        return self.rng.sample(range(rank), rank) if self.rng.random() < 0.25 else list(range(rank))

    def make_inputs(self, sizes, device):
        inputs = []
        for shape, order in self.inputs:
            shape = [size if type(size) is int else sizes[int(size[1:])] for size in shape]
            inputs.append(torch.empty_permuted(shape, order, device=device).copy_(torch.randn(shape)))
        return inputs

    def pick(self):
        names = list(self.values[0])
        return self.rng.choice(names[-1:] if self.rng.random() < 0.7 else names)

    def add(self, expression):
        try:
            with warnings.catch_warnings(action="ignore"):
                found = [eval(expression, NAMESPACE | values) for values in self.values]
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError, AttributeError):
            return
        if all(0 < each.numel() <= _MOST_ELEMENTS and each.dim() < 6 and each.abs().max() < 1000 for each in found):
            name = f"v{len(self.lines)}"
            self.lines.append(f"{name} = {expression}")
            for values, value in zip(self.values, found, strict=True):
                values[name] = value

    def shapes(self, x):
        return [values[x].shape for values in self.values]

    def ranked(self, x, rank=1):
        """The value with at least this rank, its shape at the bucket, and one of its dimensions."""
        missing = max(0, rank - len(shape := self.shapes(x)[0]))
        shape = [1] * missing + list(shape)
        return x + "[None]" * missing, shape, self.rng.randrange(len(shape))

    def is_fixed(self, x, dim):
        return len({(*[1] * 5, *shape)[dim] for shape in self.shapes(x)}) == 1

    def like(self, x):
        return self.rng.choice([name for name in self.values[0] if self.shapes(name) == self.shapes(x)])

    def unary(self, x):
        return self.rng.choice(_UNARY).format(x)

    def binary(self, x):
        other = self.pick() if self.rng.random() < 0.5 else self.like(x)
        forms = ("{0} + {1}", "{0} * {1}", "{0} / ({1}.abs() + 1)", "{0} - {1}.reshape({0}.shape)")
        return self.rng.choice(forms).format(x, other)

    def view(self, x):
        rng, (x, shape, dim) = self.rng, self.ranked(x)
        order, lead, size = rng.sample(range(len(shape)), len(shape)), ":, " * dim, f"{x}.size({dim})"
        return x + rng.choice([
            f".reshape({', '.join(f'{x}.size({axis})' for axis in order)})", f".flatten({dim})", f".flatten(0, {dim})",
            f".unsqueeze({dim})", f".permute({order})", f".transpose({dim}, -1)", f"[{lead}{rng.randint(-2, 1)}]",
            f"[{lead}{rng.randint(-3, 2)}::{rng.randint(1, 3)}]", f"[{lead}:{rng.choice((-2, -1, 2, 5))}]",
            f"[{lead}{size} // 2:]", f".chunk(2, {dim})[-1]", f".unflatten({dim}, (2, -1))", ".reshape(-1, 2)",
            f".unsqueeze(0).expand({size}, *{x}.shape) * 2",
            f".unfold({dim}, 2, {rng.randint(1, 3)}).contiguous()", ".diagonal() * 2",
        ])  # fmt: skip

    def move(self, name):
        rng, (x, shape, dim) = self.rng, self.ranked(name)
        pads, size = [rng.randint(-1, 3) for _ in range(2 * min(2, len(shape)))], f"{x}.size({dim})"
        steps = f"torch.arange({rng.choice((5, size))}, device={x}.device)"
        return rng.choice([
            f"{x}.roll({rng.randint(-5, 5)}, {dim})", f"{x}.flip({dim})", f"{x}.repeat_interleave(2, {dim})",
            f"{x}.repeat({[rng.randint(1, 2) for _ in shape]})", f"F.pad({x}, {pads}, value=1)",
            f"F.pad({x}, (0, -{x}.size(-1) % 4))", f"F.pad({x}, ({size}, 0))",
            f"F.pad({x}, (1, 2), {rng.choice(('reflect', 'replicate', 'circular'))!r})",
            f"torch.cat([{x}, {self.like(name)}, {x}.narrow({dim}, 0, 1)], {dim})",
            f"torch.stack([{self.like(name)}, {x}], {dim})", f"torch.cat([-{x}[..., 1:], {x}[..., :1]], -1)",
            f"{x}.index_select({dim}, {steps} * 3 % {size})", f"{x}[{':, ' * dim}{steps} % {size} - 1]",
            f"{x}.gather(-1, ({steps} % {x}.size(-1)).expand(*{x}.shape[:-1], -1))",
        ])  # fmt: skip

    def update(self, name):
        rng, (x, _, dim), other = self.rng, self.ranked(name), self.like(name)
        steps = f"torch.arange({x}.size({dim}), device={x}.device)"
        start = rng.choice((1, -2, f"{x}.size(-1) // 2"))
        return rng.choice([
            f"{x}.slice_scatter({other}[..., {start}::2] * 2, -1, {start}, None, 2)",
            f"{x}.select_scatter({other}[0], 0, -1)", f"assigned({x}, (..., slice(None, -1)), 2.0)",
            f"{x}.index_add({dim}, {steps} // 2, {other})", f"{x}.index_copy({dim}, {steps}.flip(0), {other})",
            f"{x}.index_fill({dim}, {steps} // 3, 2.0)",
            f"{x}.movedim({dim}, 0).index_put(({steps} // 2,), {other}.movedim({dim}, 0), True)",
        ])  # fmt: skip

    def reduce(self, x):
        rng, (x, shape, dim) = self.rng, self.ranked(x)
        dims = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
        over = f"({dims}, keepdim={rng.random() < 0.5})"
        return rng.choice([
            f"{x}.sum{over}", f"{x}.mean{over}", f"{x}.amax{over}", f"{x}.logsumexp{over}", f"{x}.softmax({dim})",
            f"{x}.log_softmax({dim})", f"{x}.cumsum({dim})", f"{x}.var({dims}, correction=0)",
            f"({x}.abs() + 1).norm(dim={dim})", f"F.layer_norm({x}, {x}.shape[{dim}:], eps=0.5)",
            f"F.rms_norm({x}, {x}.shape[-1:], eps=0.5)", f"F.group_norm({x}, 1, eps=0.5)",
            f"F.batch_norm({x}, None, None, training=True, eps=0.5)", f"F.instance_norm({x}, eps=0.5)",
        ])  # fmt: skip

    def compare(self, x):
        """Only of inputs: a rounding error can tip these."""
        rng, (x, _, dim) = self.rng, self.ranked(f"x{self.rng.randrange(len(self.inputs))}")
        return rng.choice([
            f"{x}.argmax({dim})", f"{x}.argmin()", f"{x}.max({dim})[1]", f"({x} > 1).any({dim})", f"{x}.sort({dim})[1]",
            f"{x}.topk(2, {dim})[{rng.randint(0, 1)}]", f"({x} > -2).all()", f"{x}.cummax({dim})[1]",
        ]) + ".float()"  # fmt: skip

    def gemm(self, name):
        x, other = self.ranked(name, 2)[0], self.like(name)
        linear = f"F.linear({x}, fixed({x}, 4, {x}.size(-1)), fixed({x}, 4))"
        return self.rng.choice([linear, linear, f"{x} @ {other}.mT", f"{x}.mT @ {other}"])

    def convolve(self, name):
        rng, rank = self.rng, self.rng.choice([3, 4, 4, 5])
        x, shape, _ = self.ranked(name, rank)
        if not self.is_fixed(name, 1 - len(shape)):
            x, shape = f"{x}.unsqueeze(1)", [shape[0], 1, *shape[1:]]
        window, groups = [rng.randint(1, 3) for _ in shape[2:]], rng.choice([1, shape[1]])
        stride, padding, dilation = rng.randint(1, 3), rng.randint(0, 2), rng.choice([1, 1, 2])
        if rng.random() < 0.3:
            geometry = f"{stride}, {padding}, {rng.randrange(stride)}, {groups}, {dilation}"
            return f"F.conv_transpose{len(window)}d({x}, fixed({x}, *{[shape[1], 2, *window]}), None, {geometry})"
        weight = f"fixed({x}, *{[2 * groups, shape[1] // groups, *window]})"
        return f"F.conv{len(window)}d({x}, {weight}, None, {stride}, {padding}, {dilation}, {groups})"

    def window(self, name):
        rng, (x, shape, _) = self.rng, self.ranked(name, self.rng.choice([3, 4, 4]))
        rank, window = len(shape) - 2, rng.randint(2, 3)
        pool = f"{rank}d({x}, {window}, {rng.randint(1, window)}, {rng.randint(0, 1)}, ceil_mode={rng.random() < 0.5}"
        mode = rng.choice(["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear"])
        size = rng.choice(["scale_factor=2", "scale_factor=0.75", "3", f"[size + 2 for size in {x}.shape[2:]]"])
        aligns = None if "nearest" in mode else rng.random() < 0.5
        return rng.choice([
            f"F.max_pool{pool})", f"F.avg_pool{pool}, count_include_pad={rng.random() < 0.5})",
            f"F.adaptive_{rng.choice(('avg', 'max'))}_pool{rank}d({x}, {rng.randint(1, 3)})",
            *[f"F.interpolate({x}, {size}, mode={mode!r}, align_corners={aligns})"] * 3,
        ])  # fmt: skip

    def attend(self, name):
        rng, (x, _, _) = self.rng, self.ranked(name, self.rng.choice([2, 3, 4]))
        query, key = (f"F.linear({x}, fixed({x}, 4, {x}.size(-1)) / {x}.size(-1))",) * 2
        key += rng.choice(["", "", ".flip(-2)", "[..., 1:, :]"])
        if rng.random() < 0.3:
            return f"({query} @ {key}.mT).softmax(-1) @ {key}"
        mask = rng.choice(["None", "is_causal=True", f"({query} @ {key}.mT).detach()"])
        return f"F.scaled_dot_product_attention({query}, {key}, {key}, {mask})"
