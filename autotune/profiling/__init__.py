"""Where a call's time and memory go: by source line, by module and by kernel.

`measuring` leads. It times the `subject`'s call undisturbed, and `recording` runs it again under torch's profiler, with
the `tracer` marking `places`. `trace` reads those events as stretches, each with its `work`, and `accounting` shares
the undisturbed time out among them. `tables` sums the shares, and `verdict` holds them against the device's `peaks`.
`result` is what the user gets, and `perfetto` its exported trace.
"""

from autotune.profiling.measuring import profile
from autotune.profiling.result import Profile

__all__ = ["Profile", "profile"]
