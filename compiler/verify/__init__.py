"""What a right answer is, and the references that kernels, plans and graphs are held to."""
