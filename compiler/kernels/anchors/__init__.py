"""The ways to run each kind of kernel. Each is a `variant` with its knobs, its cost model and its source.

| Kind                | Variants in                                                                         |
|---------------------|-------------------------------------------------------------------------------------|
| pointwise           | `pointwise`, and `strips` for depthwise convolutions                                |
| reduction           | `reduction`                                                                         |
| matmul, convolution | `pointers` (split-K), `tma` and `patches`, which share `gemm` and `gemm_problem`    |
|                     | `tf32x3` runs the first two on float32 operands, split in two                       |
| grouped             | `grouped`                                                                           |
| attention           | `attention`, whose source `flash_kernel` and `flash_tiles` write                    |

`library` has the two that call torch. `compiler.kernels.registry` lists them all.
"""
