"""The `%profile` magic and its views."""
