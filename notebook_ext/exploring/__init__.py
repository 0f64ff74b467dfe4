"""The widgets of `report.explore()`: one `widget` with two tabs, `kernels` and `fusions`, each of them a `pane`."""
