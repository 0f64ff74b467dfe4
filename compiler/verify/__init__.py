"""What a right answer is, and the references that kernels, plans and graphs are held to.

`accuracy` is the rule. `checking` holds a kernel or a plan to it, and `baseline` a whole captured graph. Both need a
`reference` in higher precision, which `pieces` and `offloading` keep within memory. `orders` checks a sort's ties.

`domains` and `mask_operands` make up operands for a kernel alone. `verified_cache` remembers what has passed.
"""
