"""Compiled models as files. `saving` is left out here, since it needs Dynamo and a load does not.

The `container` holds tensors and the `contents`: a graph, which `graphs` checks against `op_names`, and the nesting of
the call and its result, as `values`. `loading` makes a `model` of them, which matches each call's `arguments` and hands
their tensors to a `runner`. `checked_runner` checks that on `trial_inputs` and on the first call.

`saving` has `tracing` trace the model anew, and tries the same runner out before it writes. `refusals` turns down what
a file cannot hold, and `narrowing` carries the layers of `precision` over. `privacy` keeps the example out of the file,
with `digests` for its Python values.

A model with a range of sizes has one graph for each way that its Python takes. `range_tracing` looks for those, and
`branch_tracing` traces each, with its guards as conditions. `ranges` and `expressions` describe them in the file.
`all_sizes` sends each call to its graph, and to one of the `branch_plans`.
"""

from compiler.saved.errors import SavedModelError
from compiler.saved.loading import load

__all__ = ["SavedModelError", "load"]
