"""Compiles with no timing and no report."""

from compiler.module import compile_model, controller_of
from compiler.settings import Settings


def prepared(model, *args, kwargs=None, **options):
    """Compiles strictly for the given arguments. Returns the drop-in and its controller."""
    fast = compile_model(model, Settings(**{"strict": True, **options}))
    controller_of(fast).prepare(args, kwargs or {})
    return fast, controller_of(fast)
