"""Compiles Triton source to binaries, or interprets it.

`pool` sends requests to processes that run `server`, and keeps their binaries in the disk cache. `interpreter` runs
the same source on the CPU. Both reach Triton through `triton_private`, and `ptx` works around bugs of ptxas.
Only `interpreter` and `triton_private` import Triton.
"""


def has_triton() -> bool:
    """Whether Triton is installed. It exists for Linux only, and without it plans run in ATen."""
    try:
        from triton import language  # noqa: F401 (any folder named triton would pass a bare `import triton`)
    except ImportError:
        return False
    return True
