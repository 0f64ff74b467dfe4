"""Trying one change at a time on a compiled model: what the explorer's widgets do."""
