"""Time and memory of whole calls."""
