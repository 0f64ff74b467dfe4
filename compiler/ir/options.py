"""The fusions and other optimisations that a user or the tuner can turn off by name."""

from collections.abc import Iterable

from compiler.support.errors import UsageError

OPTIONS = {
    "epilogue": "Apply pointwise ops inside the kernel that produced their input.",
    "pointwise": "Compute a chain of pointwise ops inside the kernel that reads it.",
    "attention": "Run hand-written softmax(QK)V as one kernel.",
    "rotary": "Compute the keys of a short attention, such as their rotary embedding, inside it.",
    "masked_tiles": "Sort the tiles of a long attention's mask on the device, and skip those that it hides.",
    "merge_projections": "Run the linear layers that share an input as one GEMM.",
    "gated_activation": "Compute both GEMMs of a gated activation, and the gate, in one kernel.",
    "gemv": "Compute a lone row's norm and all its projections in one kernel, with no merged copy of the weights.",
    "narrow_weights": "Widen a quantized weight inside the GEMM that loads it, where that has few rows.",
    "sum_as_gemm": "Run a sum over a broadcast product as a GEMM.",
    "residual_in_norm": "Leave a residual sum to the norm after it, so that a large GEMM needs no epilogue.",
    "aligned_rows": "Pad the rows of a GEMM's operands in memory, where their size is unaligned.",
    "aligned_heads": "Widen attention heads of an unaligned size with zeros, in their projections' weights.",
    "fold_batch_norm": "Fold a batch norm into the weights of the convolution before it.",
    "tf32": "Multiply float32 in TF32 wherever torch's flags allow it, not only where the library chooses to.",
    "dead_taps": "Drop the filter taps that only ever see padding.",
    "rematerialization": "Recompute cheap activations in the backward pass, where that leaves less to keep.",
    "convolution_backward": "Give each gradient of a convolution a kernel of its own.",
    "whole_step": "Compile a training step's `backward()`, clipping and optimiser together with its model.",
    "split_reduction": "Reduce a few very long rows in two steps, to fill the GPU.",
    "short_sorts": "Run `topk` and short sorts as generated kernels.",
    "channels_last": "Keep the activations and weights of convolutions channels-last.",
    "cat_in_place": "Write the pieces of a cat straight into its buffer, so that joining them costs no copy.",
    "scatter_in_place": "Let a scatter write into its base, where nothing reads that afterwards.",
    "state_in_place": "Let a scatter into one of the model's buffers, such as a KV cache, touch only what it writes.",
    "dependent_launch": "Use PDL, so that a kernel starts while the one before it drains (sm90 and newer).",
    "parallel_branches": "Run independent branches, and the repacking of weights, on a second stream.",
    "cuda_graph": "Replay all launches as one CUDA graph.",
}


def check_option_names(names: Iterable[str]) -> None:
    if unknown := sorted(repr(name) for name in names if name not in OPTIONS):
        raise UsageError(f"Cannot disable {', '.join(unknown)}. The known fusions are: {', '.join(OPTIONS)}.")


class Switches:
    """Tracks which options are enabled, and which of them changed this graph."""

    def __init__(self, disabled: frozenset[str] = frozenset()) -> None:
        self.disabled = disabled
        self.applied: set[str] = set()

    def use(self, name: str) -> bool:
        """Whether an option is enabled. Records it as applied, so call this only once it is known to apply."""
        if name not in OPTIONS:
            raise KeyError(name)
        if name in self.disabled:
            return False
        self.applied.add(name)
        return True
