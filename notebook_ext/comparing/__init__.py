"""The `%compare` magic and its views."""
