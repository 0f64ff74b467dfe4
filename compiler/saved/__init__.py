"""Compiled models as files. `saving` is left out here, since it needs Dynamo and a load does not.

The `container` holds tensors and the `contents`: a graph, which `graphs` checks against `op_names`, and the nesting of
the call and its result, as `values`. `loading` makes a `model` of them, which matches each call's `arguments` and hands
their tensors to a `runner`. `saving` tries the same runner out before it writes.
"""

from compiler.saved.errors import SavedModelError
from compiler.saved.loading import load

__all__ = ["SavedModelError", "load"]
