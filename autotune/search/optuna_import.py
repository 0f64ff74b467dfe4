"""Optuna, imported on a thread of its own.

It keeps the errors from optional packages that are missing. Their tracebacks would hold every frame of the importing
thread for good, and with those the user's model and tensors.
"""

import importlib
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor(1) as _thread:
    _thread.submit(importlib.import_module, "optuna").result()

import optuna

__all__ = ["optuna"]
