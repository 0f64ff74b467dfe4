"""Runs a plan: launches, buffers, checks and CUDA graphs."""
