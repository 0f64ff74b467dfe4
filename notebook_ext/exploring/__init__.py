"""The widgets of `report.explore()`."""
