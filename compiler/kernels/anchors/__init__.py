"""The ways to run each kind of kernel. Each is a `variant` with its knobs, its cost model and its source.

| Kind                | Variants in                                                                              |
|---------------------|------------------------------------------------------------------------------------------|
| pointwise           | `pointwise`, `resampling`, and `strips` for depthwise convolutions                       |
| reduction           | `reduction`, whose loops `row_passes` writes                                             |
| matmul, convolution | `pointers` (split-K), `tma` and `patches`, which share `gemm` and `gemm_problem`         |
|                     | `tf32x3` runs the first two on float32 operands, split in two                            |
| gemv, short matmul  | `gemv` and `gemv_int4`                                                                   |
| attention           | `attention` and `flash_split`, written by `flash_kernel`, `flash_tma` and `flash_tf32x3` |
| attention_backward  | `flash_backward`                                                                         |
| any other           | The file of its name                                                                     |

`library` has the two that call torch. `compiler.kernels.registry` lists them all.
"""
