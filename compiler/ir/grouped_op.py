"""A grouped GEMM in any dtype and layout. Torch traces its own only in bfloat16, and only with aligned rows."""

import torch
from torch import Tensor

from compiler.support.autocast import NO_AUTOCAST, autocasting


def _grouped_mm(self: Tensor, mat2: Tensor, offs: Tensor) -> Tensor:
    """`offs` says where each group of rows ends. The last one takes all that remain."""
    groups = self.tensor_split(offs[:-1].tolist())
    with autocasting(NO_AUTOCAST):
        return torch.cat([rows @ matrix for rows, matrix in zip(groups, mat2, strict=True)])


def _traced(self: Tensor, mat2: Tensor, offs: Tensor) -> Tensor:
    return self.new_empty(self.size(0), mat2.size(2))


_library = torch.library.Library("nbtune", "FRAGMENT")
_library.define("grouped_mm(Tensor self, Tensor mat2, Tensor offs) -> Tensor")
_library.impl("grouped_mm", _grouped_mm, "CompositeExplicitAutograd")
torch.library.register_fake("nbtune::grouped_mm", _traced, lib=_library)

grouped_mm = torch.ops.nbtune.grouped_mm.default
