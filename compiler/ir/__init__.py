"""The graph as plain data: its nodes, types and layouts, and how to store it or run it in ATen."""
