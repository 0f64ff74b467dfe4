"""One file for each kind of kernel: its knobs, its cost and its source."""
