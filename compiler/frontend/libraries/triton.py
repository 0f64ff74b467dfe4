"""Kernels that the user wrote in Triton."""

import os

import triton.runtime

KERNEL = triton.runtime.KernelInterface
RUNTIME = os.path.dirname(triton.runtime.__file__) + os.sep
