"""Compile PyTorch models to tuned Triton kernels, checked against eager.

    fast = nbtune.autotune(model, inputs, budget=60)
    fast(*inputs); fast.report

In a notebook: `%load_ext nbtune`, then `%%compile`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbtune.shadowing import check_not_shadowed

if TYPE_CHECKING:
    from autotune.api import autotune, compile
    from autotune.comparing import compare
    from autotune.profiling import profile
    from compiler.saved import load
    from compiler.support.errors import NbtuneError

check_not_shadowed()

# This loads the light top of each of our packages, so that no file of the user's can take its name later.
from notebook_ext.views import attach_views  # noqa: E402

attach_views()

__version__ = "0.1.0"
__all__ = ["NbtuneError", "autotune", "compare", "compile", "load", "profile"]

# Imported at first use, so that `import nbtune` costs next to nothing.
_HOMES = {
    "NbtuneError": "compiler.support.errors",
    "autotune": "autotune.api",
    "compare": "autotune.comparing",
    "compile": "autotune.api",
    "load": "compiler.saved",
    "profile": "autotune.profiling",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbtune' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext nbtune` runs."""
    from notebook_ext.comparing.magics import CompareMagics
    from notebook_ext.magics import NbtuneMagics
    from notebook_ext.profiling.magics import ProfileMagics

    shell.register_magics(NbtuneMagics, ProfileMagics, CompareMagics)
