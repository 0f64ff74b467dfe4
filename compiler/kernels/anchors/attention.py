"""The variants of flash attention, with their knobs and costs. `flash_kernel` writes them all."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from compiler.ir.attention_op import MASK_TILE, SHORT_SEQUENCE
from compiler.ir.layout import ceil_div
from compiler.kernels.anchors.flash_kernel import WIDEST_PIECE, FlashKernel, head_matrices, head_pieces
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import Writer
from compiler.lowering.value import HALVES

_FLOPS_PER_US = 3.2e6  # One SM's, with the softmax in between.
_SEEN_SHARE = 0.55  # Of the tiles of a causal mask, and a guess for any other.
_MOST_LIVE = 128  # A thread that carries more float32 values through a long loop spills.


class Flash(Variant):
    """Loads through pointers, so the keys and values may be any expression."""

    name = "flash"

    def space(self) -> Space | None:
        if not self.device.has_tensor_cores:
            return None
        sizes, largest = self.spec.sizes, MASK_TILE if "tile_order" in self.spec.anchors[-1].args else 256
        return {
            "block_m": powers_of_two(16, largest, sizes["m"]),
            "block_n": powers_of_two(16, largest, sizes["n"]),
            "warps": (1, 2, 4, 8),
            "stages": (1, 2, 3, 4),
        }

    @property
    def depth(self) -> int:
        return sum(block for _, block in head_pieces(self.spec.sizes["k"]))

    @property
    def width(self) -> int:
        """Of the values that one program weighs."""
        return sum(block for _, block in head_pieces(min(self.spec.sizes["width"], WIDEST_PIECE)))

    @property
    def held_depth(self) -> int:
        """Of the queries in registers. From Hopper on they stay in shared memory."""
        return self.depth if self.device.capability < 90 else 0

    @property
    def slowdown(self) -> float:
        return 1 if self.spec.anchors[-1].dtype in HALVES else 16

    def shared_bytes(self, knobs: Knobs) -> int:
        elements = knobs["block_m"] * self.depth + knobs["block_n"] * (self.depth + self.width) * knobs["stages"]
        return elements * self.spec.anchors[-1].dtype.itemsize

    def register_objection(self, knobs: Knobs) -> str | None:
        block_m, block_n, itemsize = knobs["block_m"], knobs["block_n"], self.spec.anchors[-1].dtype.itemsize
        if block_m * (block_n + self.width) > (192 if itemsize == 2 else 64) * 32 * knobs["warps"]:
            return "the scores would not fit in registers"
        if itemsize > 2 and block_m * block_n > 8 * 32 * knobs["warps"]:
            return "without tensor cores, its unrolled GEMMs would not fit in registers"
        return None

    def objection(self, knobs: Knobs) -> str | None:
        if reason := self.register_objection(knobs):
            return reason
        if knobs["block_m"] * knobs["block_n"] < 128 * knobs["warps"]:
            return "most threads would be idle"
        if self.shared_bytes(knobs) > self.device.shared_bytes - 8192:
            return "its stages would not fit in shared memory"
        steps = max(1, self.spec.sizes["n"] // knobs["block_n"])
        return "it has more stages than steps" if knobs["stages"] > steps else None

    def crowding(self, block_m: int, block_n: int, warps: int) -> float:
        """How much slower a program is for the registers that it needs."""
        crowding = 1 + 0.25 * (block_m * block_n > 64 * 32 * warps) + 0.1 * (warps != 4)
        if self.spec.sizes["n"] <= SHORT_SEQUENCE and self.depth < 64:
            return crowding
        has_terms = len(self.spec.anchors) > 1 or self.spec.anchors[-1].args["mask"]
        columns = block_n * (2 if has_terms else 1.5) + self.width + self.held_depth / 4
        live = block_m * columns / (32 * min(warps, block_m // 16))
        # With so few keys in a step, reading wide queries again takes longer than multiplying them.
        crowding *= 1.5 if block_n < 32 and self.depth > WIDEST_PIECE else 1
        return crowding * max(1, live / _MOST_LIVE) ** 2

    def cost(self, block_m: int, block_n: int, warps: int) -> float:
        sizes, args = self.spec.sizes, self.spec.anchors[-1].args
        skips = sizes["n"] > SHORT_SEQUENCE and (args.get("is_causal") or "tile_order" in args)
        steps = ceil_div(sizes["n"], block_n) * (_SEEN_SHARE if skips else 1)
        programs = sizes["batch"] * ceil_div(sizes["m"], block_m) * ceil_div(sizes["width"], WIDEST_PIECE)
        queue = ceil_div(programs, self.device.processors)
        speed = _FLOPS_PER_US / self.slowdown * (1 if block_m >= 16 * warps >= 64 else 0.6 if queue == 1 else 0.4)
        speed *= self.device.speed.tensor_cores
        work = steps * 2 * block_m * block_n * (self.depth + self.width) / speed
        each = work * self.crowding(block_m, block_n, warps) + self.step_us(block_m) * steps + 0.3
        return LAUNCH_US + max(queue * each, self.memory_us + 0.1 * queue * work)

    def step_us(self, block_m: int) -> float:
        """What a step costs besides its products."""
        return 0.1

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space = self.space()
        assert space is not None
        for block_m, block_n, warps in itertools.product(space["block_m"], space["block_n"], (2, 4, 8)):
            for stages in (3, 2, 1):
                knobs = {"block_m": block_m, "block_n": block_n, "warps": warps, "stages": stages}
                if not self.objection(knobs):
                    is_long = self.spec.sizes["n"] > max(SHORT_SEQUENCE, 2 * block_n)
                    yield self.cost(block_m, block_n, warps) * (1.3 if is_long and stages == 1 else 1), knobs
                    break

    def write(self, knobs: Knobs) -> list[KernelSource]:
        return [FlashKernel(Writer(self.spec, self.device), knobs).write()]


class FlashTma(Flash):
    """Loads the keys and values of a long sequence by TMA (sm90 and newer)."""

    name = "flash_tma"

    def space(self) -> Space | None:
        spec = self.spec
        if self.device.capability < 90 or spec.anchors[-1].dtype not in HALVES or spec.index_type != torch.int32:
            return None
        space = super().space()
        if space is None or spec.sizes["n"] <= SHORT_SEQUENCE or spec.sizes["m"] < 64 or not head_matrices(spec):
            return None
        return {**space, "block_m": space["block_m"][2:], "warps": (4, 8)}

    def objection(self, knobs: Knobs) -> str | None:
        return "most threads would be idle" if knobs["block_m"] < 16 * knobs["warps"] else super().objection(knobs)

    def crowding(self, block_m: int, block_n: int, warps: int) -> float:
        # Several programs of 64 by 64 fit on an SM, and one's softmax hides behind another's products.
        crowding = super().crowding(block_m, block_n, warps) * (1 if block_m == 64 and block_n <= 64 else 1.1)
        # TMA is slow on rows that end within a sector, so more queries had better share each load.
        return crowding * (1.7 if block_m == 64 and self.spec.sizes["k"] % 16 else 1)

    def step_us(self, block_m: int) -> float:
        return 0.04 * block_m / 64

    def write(self, knobs: Knobs) -> list[KernelSource]:
        return [FlashKernel(Writer(self.spec, self.device), knobs, uses_tma=True).write()]


class FlashTf32x3(Flash):
    """Multiplies float32 on the tensor cores, as three TF32 products."""

    name = "flash_tf32x3"

    def space(self) -> Space | None:
        return super().space() if self.device.capability >= 80 and self.spec.anchors[-1].dtype not in HALVES else None

    @property
    def slowdown(self) -> float:
        return 6

    def shared_bytes(self, knobs: Knobs) -> int:
        parts = knobs["block_m"] * self.depth + 2 * knobs["block_n"] * max(self.depth, self.width)
        return super().shared_bytes(knobs) + 4 * parts

    def live(self, block_m: int, block_n: int, warps: int) -> float:
        """A thread's share of the scores, the totals and the operands, each of which it holds twice."""
        rows = block_m / min(warps, block_m // 16)
        columns = block_n + self.width + self.held_depth / 2
        return 2 * (rows * columns + block_n * max(self.depth, self.width) / warps) / 32

    def register_objection(self, knobs: Knobs) -> str | None:
        fits = self.live(knobs["block_m"], knobs["block_n"], knobs["warps"]) <= 2 * _MOST_LIVE
        return None if fits else "the split operands would not fit in registers"

    def crowding(self, block_m: int, block_n: int, warps: int) -> float:
        crowding = 1 + 0.1 * (warps != 4) + 0.4 * (block_m > 16 * warps)
        return crowding * max(1, self.live(block_m, block_n, warps) / _MOST_LIVE) ** 2

    def write(self, knobs: Knobs) -> list[KernelSource]:
        return [FlashKernel(Writer(self.spec, self.device), knobs, splits=True).write()]
