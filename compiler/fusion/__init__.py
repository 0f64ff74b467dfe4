"""Divides a graph into kernels, and decides what lies in memory and how."""
