"""Splits flash attention's float32 tiles for the tensor cores. Unlike a GEMM, it cannot redo a sum that overflowed."""

from compiler.kernels.writer import Writer

_LARGEST_TF32 = (2 - 2.0**-10) * 2.0**127
_LOW_SCALE = 2.0**10  # Keeps the low part of a tiny number from being subnormal, and cannot make it overflow.


def split_tf32(writer: Writer, tile: str, is_bounded: bool = False) -> tuple[str, str]:
    """A float32 tile as its nearest TF32, and the scaled rest. Only the rest is ever infinite or NaN.

    The high part of an infinity is its sign, so that no product of parts is NaN unless that of the wholes is.
    """
    high, low, finite = writer.fresh_name("high"), writer.fresh_name("low"), tile
    if not is_bounded:
        limit = f'tl.where(tl.abs({tile}) < float("inf"), {_LARGEST_TF32}, 1.0)'
        writer.line(f"{high}_limit = {limit}")
        finite = f"tl.maximum(tl.minimum({tile}, {high}_limit), -{high}_limit)"
    writer.line(f"{high} = (({finite}.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)")
    writer.line(f"{low} = ({tile} - {high}) * {_LOW_SCALE}")
    return high, low


def dot_tf32x3(left: tuple[str, str], right: tuple[str, str]) -> str:
    """The product of two split tiles. The small terms come first, since tensor cores truncate as they add."""
    (left_high, left_low), (right_high, right_low), precision = left, right, 'input_precision="tf32"'
    small = f"tl.dot({left_high}, {right_low}, tl.dot({left_low}, {right_high}, {precision}), {precision})"
    return f"tl.dot({left_high}, {right_high}, {small} * {1 / _LOW_SCALE}, {precision})"
