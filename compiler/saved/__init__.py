"""Compiled models as files. `saving` is left out here, since it needs Dynamo and a load does not.

The `container` holds tensors and the `contents`: a graph, which `graphs` checks against `op_names`, and the nesting of
the call and its result, as `values`. `loading` makes a `model` of them, which matches each call's `arguments` and hands
their tensors to a `runner`. `checked_runner` checks that on `trial_inputs` and on the first call. `saving` tries the
same runner out before it writes. `privacy` keeps the example out of the file, with `digests` for its Python values.
"""

from compiler.saved.errors import SavedModelError
from compiler.saved.loading import load

__all__ = ["SavedModelError", "load"]
