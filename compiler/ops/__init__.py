"""What each op means: its lowering to Triton expressions, and how ATen runs it."""
