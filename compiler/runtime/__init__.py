"""Runs a plan: launches, buffers, checks and CUDA graphs.

`selection` settles on a kernel for each step, which `launch` can run and `checking` has compared with ATen.
An `executable` holds them. It has `settling` run the steps that no call repeats, and a `runner` launch the others,
in the order of a `schedule` and at their places in an `arena`. On a GPU that run becomes a `recording`, in the
`workspace` that a model's plans share.

`bench` runs one kernel on made-up data for the tuner, and `plan_bench` a whole plan.
`watching` lets a profiler see each step. `copying` and `memory` are small helpers.
"""
