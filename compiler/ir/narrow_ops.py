"""The ops on narrow numbers, each with its reference in torch."""

import torch
from torch import Tensor

from compiler.support.autocast import NO_AUTOCAST, autocasting

NARROW, SCALED_MM, UNPACK_INT4 = (f"nbtune.{name}.default" for name in ("narrow", "scaled_mm", "unpack_int4"))
GROUP, NIBBLES = 128, 8
"""So many int4 codes share a scale, and a word. Word `i` of a group holds its codes `i`, `i + 16`, `i + 32`..."""
GROUP_WORDS = GROUP // NIBBLES
INT4_ZERO = 8


def _narrow(self: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """The factors must bring every value within the type's range."""
    scaled = self.to(torch.promote_types(self.dtype, torch.float32)) * factors
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype)


def _scaled_mm(
    bias: Tensor | None,
    column_scales: Tensor,
    row_scales: Tensor,
    self: Tensor,
    mat2: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    is_aligned = self.is_cuda and self.size(0) > 16 and self.size(1) % 16 == mat2.size(1) % 16 == 0
    is_aligned = is_aligned and self.is_contiguous() and mat2.mT.is_contiguous()
    with autocasting(NO_AUTOCAST):
        if is_aligned and has_library_kernel(self.dtype, dtype) and torch.cuda.get_device_capability() >= (8, 9):
            scales = row_scales.contiguous(), column_scales.contiguous()[None]
            return torch._scaled_mm(self, mat2, *scales, bias, out_dtype=dtype, use_fast_accum=True, out=out)
        wide = torch.promote_types(dtype, torch.float32)
        is_integer = is_aligned and self.dtype == torch.int8
        total = torch._int_mm(self, mat2).to(wide) if is_integer else self.to(wide) @ mat2.to(wide)
    total = total.mul_(row_scales).mul_(column_scales)
    total = total if bias is None else total.add_(bias)
    return total.to(dtype) if out is None else out.copy_(total)


def has_library_kernel(codes: torch.dtype, result: torch.dtype) -> bool:
    """Whether torch does a whole `scaled_mm` in one."""
    return codes.is_floating_point and result == torch.bfloat16


def _unpack_int4(words: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    result = words.new_empty(len(words), scales.size(1), NIBBLES, GROUP_WORDS, dtype=dtype)
    grouped = words.unflatten(1, (-1, GROUP_WORDS))
    for nibble in range(NIBBLES):
        result[:, :, nibble] = ((grouped >> 4 * nibble & 15) - INT4_ZERO) * scales[..., None]
    return result.flatten(1)


_OPERANDS = "Tensor? bias, Tensor column_scales, Tensor row_scales, Tensor self, Tensor mat2, ScalarType dtype"
_library = torch.library.Library("nbtune", "FRAGMENT")
for _schema, _function in {
    "narrow(Tensor self, Tensor factors, ScalarType dtype) -> Tensor": _narrow,
    f"scaled_mm({_OPERANDS}) -> Tensor": _scaled_mm,
    f"scaled_mm.out({_OPERANDS}, *, Tensor(a!) out) -> Tensor(a!)": _scaled_mm,
    "unpack_int4(Tensor words, Tensor scales, ScalarType dtype) -> Tensor": _unpack_int4,
}.items():
    _library.define(_schema)
    _library.impl(_schema.partition("(")[0], _function, "CompositeExplicitAutograd")
