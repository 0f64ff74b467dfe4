"""Where a call's time and memory go: by source line, by module and by kernel."""

from autotune.profiling.measuring import profile
from autotune.profiling.result import Profile

__all__ = ["Profile", "profile"]
