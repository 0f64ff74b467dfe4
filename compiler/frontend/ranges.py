"""`up_to`: plans for every size up to those of a given call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

from compiler.engine.bucket_jobs import build_ahead
from compiler.engine.buckets import Bucket
from compiler.engine.covering import covering, cut_to
from compiler.frontend.sized_call import SizedCall
from compiler.frontend.spellings import Arguments
from compiler.support.errors import BadInputs, UsageError
from compiler.support.structure import builder, flatten, without_floats

_MOST_BUCKETS = 8  # Finer ones follow in the background, for the sizes that calls really have.


def check_range(example: Arguments, largest: Arguments) -> None:
    (own, small), (other, large) = flatten(example), flatten(largest)
    kinds = [[(each.dim(), each.dtype, each.device) for each in tensors] for tensors in (small, large)]
    if without_floats(own) != without_floats(other) or kinds[0] != kinds[1]:
        raise UsageError("up_to must be a call like the example: the same arguments, with only other sizes.")
    for first, second in zip(small, large, strict=True):
        if any(size > most for size, most in zip(first.shape, second.shape, strict=True)):
            sizes = " and ".join(str(list(each.shape)) for each in (second, first))
            raise UsageError(f"up_to has a smaller tensor than the example: {sizes}. Give the largest call.")


def calls_with_ones(example: Arguments, largest: Arguments) -> Iterator[Arguments]:
    """The largest call, cut to 1 along each set of its varying sizes. Models often take another way there."""
    structure, large = flatten(largest)
    spans = [
        list(zip(first.shape, second.shape, strict=True))
        for first, second in zip(flatten(example)[1], large, strict=True)
    ]
    varying = sorted({span for each in spans for span in each if span[0] != span[1]})[:3]
    for count in range(1, len(varying) + 1):
        for ones in itertools.combinations(varying, count):
            cuts = (tuple(slice(1 if span in ones else None) for span in each) for each in spans)
            yield builder(structure)([_dense(tensor[cut], tensor) for tensor, cut in zip(large, cuts, strict=True)])


def _dense(part: Tensor, whole: Tensor) -> Tensor:
    return whole if part.shape == whole.shape else part.detach().clone().requires_grad_(whole.requires_grad)


def prepare_range(call: SizedCall, tensors: Sequence[Tensor]) -> None:
    """`tensors` are the graph's inputs in the largest call."""
    sized, cache = call.sized, call.cache
    call.may_lend, most = False, sized.symbols.read(tensors)
    call.promise(most, tensors)
    buckets: list[Bucket] = covering(sized.ladder, most, cache.padded, min(_MOST_BUCKETS, cache.room))
    paddings = {bucket: sized.padding(bucket) for bucket in buckets if cache.is_new(bucket)}
    for each in filter(None, paddings.values()):  # All their kernels are built side by side.
        build_ahead(sized, each, call.settings)
    for bucket, padding in paddings.items():
        try:
            call.build(bucket, padding, cut_to(sized.symbols, sized.ladder, bucket, tensors))
        except BadInputs:  # The model refuses a piece of that call. The largest bucket serves these sizes.
            continue
