"""Draws random programs as Python source, so that one that fails can be read and run."""

import math
import warnings
from random import Random

import torch
import torch.nn.functional as F
from hypothesis import reject

from compiler.ir.layout import dense_strides
from compiler.ir.options import OPTIONS
from compiler.kernels import registry
from compiler.kernels.candidate import ATEN, Choices
from tests.plans import gpu_for, random_candidate
from tests.support import FLOATS, Compiled, expected, problems, random

_SIZES = (1, 2, 3, 4, 4, 5, 6, 8, 8, 12, 17, 33, 67)
_MOST_ELEMENTS = 9000
_UNARY = (
    "{0}.relu()", "-{0}", "{0}.abs()", "{0} * 2", "{0} + 1", "{0} * 0.5", "{0}.tanh()", "{0}.sigmoid()", "F.gelu({0})",
    "F.silu({0})", "{0}.clamp(-1, 2)", "{0}**2", "{0}.float()", "{0}.clone()", "{0}.contiguous()", "{0}.tril()",
    "({0}.abs() + 1).rsqrt()", "torch.ones_like({0})", "{0}.mT", "{0}.flatten()", "{0}.squeeze()",
)  # fmt: skip
_BINARY = ("{0} + {1}", "{0} * {1}", "{0} - {1}", "{0}.maximum({1})", "{0} / ({1}.abs() + 1)")
_STEPS = ("{0} > 0", "{0}.long()", "{0}.int() // 3", "{0}.argmax(-1)", "({0} > 1).any(0)", "{0}.max(0)[1]")


class Drawing:
    """Grows a program line by line. A line that eager rejects is dropped."""

    def __init__(self, rng):
        self.rng, self.inputs, self.lines, self.values = rng, [], [], {}
        self.dtype = rng.choice((*FLOATS[:3], *FLOATS, torch.int64))
        self.new([self.size() for _ in range(rng.randint(1, 4))])
        kinds = [self.unary, self.binary, self.view] * 3 + [self.move, self.reduce, self.gemm] * 2
        kinds += [self.convolve, self.window, self.attend, self.step, self.update, self.foreign]
        for _ in range(rng.randint(2, 14)):
            known = len(self.inputs)
            if not self.add(rng.choice(kinds)(self.pick())):
                del self.inputs[known:]
                self.values = {name: t for name, t in self.values.items() if name[0] == "v" or int(name[1:]) < known}
        self.add(f"{list(self.values)[-1]} * 3") if self.lines else self.add("x0 * 3")
        computed = [name for name in self.values if name[0] == "v"]
        unread = [name for name in computed if not any(name in line.partition("=")[2] for line in self.lines)]
        self.outputs = [name for name in computed if name in unread or rng.random() < 0.15]
        self.weights = [place for place in range(1, len(self.inputs)) if rng.random() < 0.5]
        disable = frozenset(name for name in OPTIONS if rng.random() < 0.08)
        self.settings = {"weights": self.weights, "freeze": rng.random() < 0.3, "disable": disable}
        self.tuning = max(0, rng.randint(-100, 100))
        """Seeds the choice of candidates. With 0, each kernel runs its default."""

    @property
    def source(self):
        names = ", ".join(f"x{place}" for place in range(len(self.inputs)))
        return "\n    ".join([f"def program({names}):", *self.lines, f"return [{', '.join(self.outputs)}]"])

    def __str__(self):
        return f"{self.source}\ninputs: {self.inputs}\nsettings: {self.settings}, tuning: {self.tuning}"

    def make_inputs(self, device):
        return [_strided(*row, device) for row in self.inputs]

    def size(self):
        return self.rng.choice(_SIZES)

    def new(self, shape, dtype=None):
        rng, shape = self.rng, list(shape)
        while math.prod(shape) > _MOST_ELEMENTS and not self.inputs:
            shape[shape.index(max(shape))] //= 2
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else None
        strides = dense_strides([size + (rng.random() < 0.08) for size in shape], order)
        strides = [stride * (rng.random() > 0.03) for stride in strides]
        self.inputs.append((shape, strides, int(rng.random() < 0.1), dtype or self.dtype))
        self.values[f"x{len(self.inputs) - 1}"] = _strided(*self.inputs[-1], "cpu")
        return f"x{len(self.inputs) - 1}"

    def pick(self):
        names = list(self.values)
        recent = [name for name in names if name[0] == "v"][-2:] or names
        return self.rng.choice(recent if self.rng.random() < 0.7 else names)

    def like(self, shape, dtype):
        """An earlier value of this type, or a new input."""
        found = [name for name, t in self.values.items() if list(t.shape) == list(shape) and t.dtype == dtype]
        return self.rng.choice(found) if found and self.rng.random() < 0.7 else self.new(shape, dtype)

    def add(self, expression):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = eval(expression, {"torch": torch, "F": F, **self.values})
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError):
            return False
        if not 0 < value.numel() <= _MOST_ELEMENTS or not value.double().abs().max() < 1000:
            return False
        self.values[f"v{len(self.lines):02}"] = value
        self.lines.append(f"v{len(self.lines):02} = {expression}")
        return True

    def shape(self, x, rank=1):
        """The value with at least this rank, its shape, and its dtype."""
        value = self.values[x]
        missing = max(0, rank - value.dim())
        return x + "[None]" * missing, [1] * missing + list(value.shape), value.dtype

    def unary(self, x):
        return self.rng.choice(_UNARY).format(x)

    def binary(self, x):
        rng, (_, shape, dtype) = self.rng, self.shape(x, 0)
        if rng.random() < 0.4:
            shape = [size if rng.random() < 0.7 else 1 for size in shape][rng.randint(0, len(shape)) :]
        other = self.pick() if rng.random() < 0.3 else self.like(shape, dtype)
        if rng.random() < 0.15:
            return f"torch.where({self.like(shape, torch.bool)}, {x}, {other})"
        return rng.choice(_BINARY).format(*rng.sample([x, other], 2))

    def step(self, x):
        """Only of exact values: a rounding error can tip these."""
        exact = [name for name, value in self.values.items() if name[0] == "x" or not value.is_floating_point()]
        return self.rng.choice(_STEPS).format(self.rng.choice(exact))

    def view(self, x):
        rng, (x, shape, _) = self.rng, self.shape(x)
        dim, left, parts = rng.randrange(len(shape)), math.prod(shape), []
        for _ in range(rng.randint(1, 3)):
            parts.append(rng.choice([size for size in range(1, left + 1) if left % size == 0]))
            left //= parts[-1]
        start, lead = rng.randrange(shape[dim]), ":, " * dim
        return x + rng.choice([
            f".reshape({[*parts, left]})", f".reshape({[*parts, left]})", f".flatten({dim})", f".unsqueeze({dim})",
            f".permute({rng.sample(range(len(shape)), len(shape))})", f".transpose({dim}, -1)", f"[{lead}{start}]",
            f"[{lead}{start}::{rng.randint(1, 3)}]", f"[{lead}:{start + 1}]", f".chunk(2, {dim})[-1]",
            f".unsqueeze({dim}).expand({[*shape[:dim], 3, *shape[dim:]]})", f".unfold({dim}, 2, {rng.randint(1, 3)})",
            ".diagonal()",
        ])  # fmt: skip

    def move(self, x):
        rng, (x, shape, dtype) = self.rng, self.shape(x)
        dim, pads = rng.randrange(len(shape)), [rng.randint(-1, 3) for _ in range(2 * min(2, len(shape)))]
        return rng.choice([
            lambda: f"{x}.roll({rng.randint(-5, 5)}, {dim})", lambda: f"{x}.flip({dim})",
            lambda: f"{x}.repeat({[rng.randint(1, 2) for _ in shape]})", lambda: f"F.pad({x}, {pads}, value=1)",
            lambda: f"F.pad({x}, (1, 2), 'reflect')", lambda: f"{x}.repeat_interleave(2, {dim})",
            lambda: f"torch.cat([{x}, {self.like(shape, dtype)}], {dim})",
            lambda: f"torch.stack([{self.like(shape, dtype)}, {x}], {dim})",
            lambda: f"torch.cat([-{x}[..., 1:], {x}[..., :1]], -1)",
            lambda: f"{x}.index_select({dim}, {self.new([self.size()], torch.int64)} % {shape[dim]})",
            lambda: f"{x}.gather({dim}, {self.new(shape, torch.int64)} % {shape[dim]})",
            lambda: f"{x}[{self.new([2, 3], torch.int32)} % {shape[0]} - {shape[0]}]",
        ])()  # fmt: skip

    def update(self, x):
        x, shape, dtype = self.shape(x)
        other = self.like(shape, dtype)
        return self.rng.choice([
            f"({x} * 1).add_({other})", f"{x}.slice_scatter({other}[..., 1::2], -1, 1, None, 2)",
            f"{x}.select_scatter({other}[0], 0, -1)", f"{x}.clone().copy_({other}[:1])",
        ])  # fmt: skip

    def reduce(self, x):
        rng, (x, shape, dtype) = self.rng, self.shape(x)
        dims = rng.sample(range(len(shape)), rng.randint(1, len(shape))) if rng.random() < 0.5 else [-1]
        over = f"({dims}, keepdim={rng.random() < 0.5})"
        if math.prod(shape[dim] for dim in dims) < 4 or rng.random() < 0.5:  # A norm of so few is ill-conditioned.
            softmax, scan = f"softmax({dims[0]})", f"cumsum({dims[0]})"
            return f"{x}." + rng.choice([f"sum{over}", f"mean{over}", f"amax{over}", softmax, scan])
        return rng.choice([
            lambda: f"{x}.var{over}", lambda: f"{x} - {x}.mean({dims}, keepdim=True)",
            lambda: f"F.layer_norm({x}, {shape[-1:]}, {self.like(shape[-1:], dtype)}, eps=0.5)",
            lambda: f"F.rms_norm({x}, {shape[-1:]}, eps=0.5)", lambda: f"{x}.log_softmax({dims[0]})",
            lambda: f"F.group_norm({x}, {rng.choice([1, 2])}, {self.like(shape[1:2], dtype)}, eps=0.5)",
        ])()  # fmt: skip

    def gemm(self, x):
        rng, (x, shape, dtype) = self.rng, self.shape(x)
        depth, width = shape[-1], self.size()

        def linear():
            bias = self.like([width], dtype) if rng.random() < 0.5 else None
            return f"F.linear({x}, {self.new([width, depth], dtype)}, {bias})"

        return rng.choice([
            linear, linear, lambda: f"F.silu({linear()}) * {linear()}", lambda: f"{x} @ {x}.mT",
            lambda: f"{x} @ {self.like([*shape[:-2], depth, width], dtype)}",
        ])()  # fmt: skip

    def convolve(self, x):
        rng, (x, shape, dtype) = self.rng, self.shape(x, self.rng.choice([3, 4, 4]))
        groups = rng.choice([1, 1, 1, 2, shape[1]])
        channels, window = groups * rng.choice([1, 2, 3, 8]), [rng.randint(1, 3) for _ in shape[2:5]]
        weight = self.new([channels, max(1, shape[1] // groups), *window], dtype)
        bias = self.like([channels], dtype) if rng.random() < 0.5 else None
        geometry = f"{rng.randint(1, 2)}, {rng.randint(0, 2)}, {rng.choice([1, 1, 2])}, {groups}"
        return f"F.conv{len(window)}d({x}, {weight}, {bias}, {geometry})"

    def window(self, x):
        x, _, _ = self.shape(x, 4)
        return self.rng.choice([
            "F.max_pool2d({0}, 3, 2, 1)", "F.avg_pool2d({0}, 2, 1, 1)", "F.adaptive_avg_pool2d({0}, (2, 3))",
            "F.interpolate({0}, scale_factor=2)", "F.interpolate({0}, scale_factor=2, mode='bilinear')",
        ]).format(x)  # fmt: skip

    def attend(self, x):
        rng, (x, shape, dtype) = self.rng, self.shape(x, self.rng.choice([2, 3, 4, 4]))
        keys = rng.choice([shape[-2], self.size()])
        key, value = (self.like([*shape[:-2], keys, shape[-1]], dtype) for _ in range(2))
        if rng.random() < 0.4:
            return f"({x} @ {key}.mT * 0.1 + {self.like([shape[-2], keys], dtype)}).softmax(-1) @ {value}"
        mask = self.like([shape[-2], keys], rng.choice([dtype, torch.bool])) if rng.random() < 0.4 else None
        causal = not mask and rng.random() < 0.4
        return f"F.scaled_dot_product_attention({x}, {key}, {value}, {mask}, is_causal={causal}, scale=0.1)"

    def foreign(self, x):
        return self.rng.choice(["{0}.sort(-1)[0]", "{0}.cummax(0)[0]"]).format(x)


def _strided(shape, strides, offset, dtype, device):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return random([offset + extent], dtype, device).as_strided(shape, strides, offset)


def _any_candidate(spec, device, seed):
    """Any knobs that the tuner could try, the same whenever it is asked."""
    described = gpu_for(device)
    rng, spaces = Random(f"{seed} {spec.signature}"), registry.spaces(spec, described)
    for _ in range(20):
        variant = rng.choice(list(spaces))
        candidate = random_candidate(rng, variant, spaces[variant])
        if candidate != ATEN and not registry.objection(spec, candidate, described):
            return candidate
    return None


def check_drawing(drawing, device):
    namespace = {"torch": torch, "F": F}
    exec(drawing.source, namespace)
    torch.manual_seed(0)
    example = drawing.make_inputs(device)
    try:
        namespace["program"](*example)
    except RuntimeError:  # It was drawn on the CPU, and a GPU has no integer GEMMs or convolutions.
        if device == "cpu":
            raise
        reject()
    choices = Choices(pick=lambda spec: _any_candidate(spec, device, drawing.tuning))
    settings = {"chooser": lambda key, device: choices} if drawing.tuning else {}
    compiled = Compiled(namespace["program"], example, device, **drawing.settings, **settings)
    inputs = drawing.make_inputs(device)
    for place in drawing.weights:
        inputs[place] = example[place]
    found = problems(compiled(*inputs), *expected(namespace["program"], inputs), drawing.outputs)
    assert not found, found
    assert all(fallback.kind == "unsupported" for fallback in compiled.executable.fallbacks)
    return compiled
