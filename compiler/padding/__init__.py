"""From a graph with symbolic sizes to a static one for a bucket, which gives the exact answer for any smaller sizes.

Each tensor gets the shape that it has at the bucket's sizes. What lies beyond its true sizes is padding, and may be
anything, NaN and bad indices included. The true sizes are an input. So wherever an op mixes values along a padded
dimension, its rule masks the padding with the op's identity, or uses the true size.

`graph` walks the graph and applies each op's rule from the `table`. The rules, in the other files, are written with the
`padder`. `dims` says where in a padded dimension the true elements lie, and `keys` where attention's keys are masked.
"""
