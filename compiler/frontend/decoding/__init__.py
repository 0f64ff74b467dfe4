"""A decoding loop that stays on the device, whichever library the model is from.

The `sampler` turns logits into the next `cursor`, and `samplers` keeps a model's compiled ones. The sampler and the
model's step are each a `replayed` graph. `chain` joins the two in one CUDA graph, which `ahead` queues before the host
has seen the last token.
"""
