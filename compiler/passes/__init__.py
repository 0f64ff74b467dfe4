"""Rewrites that bring a captured graph to the few forms that fusion knows."""
