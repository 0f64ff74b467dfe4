"""Launches a plan's kernels.

A `runner` has each kernel `launch`, in the order of a `schedule` and at its buffers' places in an `arena`. On a GPU
that run is captured as a `cuda_graph`, on private `streams`. Training calls that overlap get `lanes` of their own.

`constant_folding` runs the steps that no call repeats. `copying` and `pad_in` move a call's tensors in few launches,
`multi_tensor` launches an optimiser's kernels, and `watching` shows a profiler each step.
"""
