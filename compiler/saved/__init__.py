"""Compiled models as files. `saving` is left out here, since it needs Dynamo and a load does not."""

from compiler.saved.errors import SavedModelError
from compiler.saved.loading import load

__all__ = ["SavedModelError", "load"]
