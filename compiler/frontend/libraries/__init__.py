"""What nbtune knows of other libraries, a file for each. None is imported before the user has imported its library."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any


def is_pure_method(function: Any) -> bool:
    """Whether its result depends only on its object's attributes and its arguments, and it changes nothing."""
    if "transformers.configuration_utils" not in sys.modules:
        return False
    from compiler.frontend.libraries.transformers import PURE_METHODS

    return any(function is each for each in PURE_METHODS)


def set_up_test(function: Any) -> Callable[[Any], bool] | None:
    """For a function that readies a module once and changes none of its results: what tells that it has done so."""
    if "transformers.configuration_utils" not in sys.modules:
        return None
    from compiler.frontend.libraries.transformers import set_up_test

    return set_up_test(function)


def is_triton_kernel(value: Any) -> bool:
    if "triton.runtime" not in sys.modules:
        return False
    from compiler.frontend.libraries.triton import KERNEL

    return issubclass(type(value), KERNEL)


def is_triton_launch(code: CodeType) -> bool:
    """Whether it is what `kernel[grid](...)` or `kernel.run(...)` calls."""
    if code.co_name not in ("<lambda>", "run") or "triton.runtime" not in sys.modules:
        return False
    from compiler.frontend.libraries.triton import RUNTIME

    return code.co_filename.startswith(RUNTIME)
