"""Compiles with no timing and no report."""

from compiler.engine.settings import Settings
from compiler.frontend import compile_model, controller_of
from compiler.saved.saving import save


def prepared(model, *args, kwargs=None, **options):
    """Compiles strictly for the given arguments. Returns the drop-in and its controller."""
    fast = compile_model(model, Settings(**{"strict": True, **options}))
    controller_of(fast).save = save
    controller_of(fast).compilation.prepare(args, kwargs or {})
    return fast, controller_of(fast)
