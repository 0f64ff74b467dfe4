"""What a compilation did and gained, and its progress while it runs."""
