"""From source text to something that can be launched.

`pool` sends requests to processes that run `server`, and keeps their binaries in the disk cache. `interpreter` runs
the same text on the CPU. Both reach Triton through `triton_private`, which has `ptx` mend the code on its way.
Only `interpreter` and `triton_private` need Triton to be imported.
"""


def has_triton() -> bool:
    """It is made for Linux only. Without it, plans run on ATen."""
    try:
        from triton import language  # noqa: F401 (any folder named triton would pass a bare `import triton`)
    except ImportError:
        return False
    return True
