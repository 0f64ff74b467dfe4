"""Tracing Python with Dynamo, under our own rules. A trace interprets the user's code, and does not run it.

`capture` decides which frames are traced, `frames_private` runs Dynamo on one, and a `trace` holds what that found.
`guards_private` words a guard that failed. `effects` makes a trace that only tells what a call would do.
`runnable` mends a graph that is to be run, ours or one that `torch.compile` hands over.

The rules are hooks on Dynamo's tracer, written with `hooks_private`:

- `rules_private` applies to every trace. It draws on `logs_private`, `loops_private`, `leaves`, `changes_private`,
  `custom_functions_private` and `real_calls_private`, which calls cached functions and the like for real.
- `backend_private` applies those on custom functions to what `torch.compile` traces for our backend.
- `symbols_private` makes what is `varying` symbolic, unless `growth_private` finds that too slow.
- `steps_private` traces through a training step.
- `effects_private` goes past the graph breaks that are harmless, for `effects`.

`dicts_private` lends Dynamo's guard on dicts to a frozen model's `Watch`.
"""
