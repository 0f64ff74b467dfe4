"""The ways to run each kind of kernel. Each is a `variant` with its knobs, its cost and its source.

| Kind                | Variants in                                                                     |
|---------------------|---------------------------------------------------------------------------------|
| pointwise           | `pointwise`, and `strips` for depthwise convolutions                            |
| reduction           | `reduction`                                                                     |
| matmul, convolution | `pointers`, `descriptors` and `patches`, which tile a `problem` as a `product`  |
| attention           | `attention`                                                                     |

`library` has the two that call torch. `compiler.kernels.registry` lists them all.
"""
