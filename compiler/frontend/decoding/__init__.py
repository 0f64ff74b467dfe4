"""A decoding loop that stays on the device, whichever library the model is from.

The `sampler` turns logits into the next `cursor`. It and the model's step are each a `replayed` graph, which `ahead`
queues before the host has seen the last token.
"""
