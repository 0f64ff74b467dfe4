"""What nbtune knows of other libraries, a file for each. None is imported before the user has imported its library."""

import sys
from typing import Any


def is_pure_method(function: Any) -> bool:
    """Whether its result depends only on its object's attributes and its arguments, and it changes nothing."""
    if "transformers.configuration_utils" not in sys.modules:
        return False
    from compiler.frontend.libraries.transformers import PURE_METHODS

    return any(function is each for each in PURE_METHODS)
