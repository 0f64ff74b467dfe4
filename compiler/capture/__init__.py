"""From a model to functional ATen graphs."""
