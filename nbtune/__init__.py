"""Compile PyTorch models to tuned Triton kernels, checked against eager.

    fast = nbtune.autotune(model, inputs, budget=60)
    fast(*inputs); fast.report

In a notebook: `%load_ext nbtune`, then `%%compile`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbtune.shadowing import check_not_shadowed

if TYPE_CHECKING:
    from autotune.comparing import compare
    from autotune.profiling import profile
    from compiler.errors import NbtuneError
    from compiler.saved import load
    from nbtune.api import autotune, compile

check_not_shadowed()

__version__ = "0.1.0"
__all__ = ["NbtuneError", "autotune", "compare", "compile", "load", "profile"]

# Imported at first use, so that `import nbtune` costs next to nothing.
_HOMES = {
    "NbtuneError": "compiler.errors",
    "autotune": "nbtune.api",
    "compare": "autotune.comparing",
    "compile": "nbtune.api",
    "load": "compiler.saved",
    "profile": "autotune.profiling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbtune' has no attribute {name!r}")
    from notebook_ext.views import attach_views

    attach_views()
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext nbtune` runs."""
    from notebook_ext.comparing.magics import CompareMagics
    from notebook_ext.magics import NbtuneMagics
    from notebook_ext.profiling.magics import ProfileMagics
    from notebook_ext.views import attach_views

    attach_views()
    shell.register_magics(NbtuneMagics, ProfileMagics, CompareMagics)
