"""Index arithmetic, expressions and the one emitter that prints them as Triton."""
