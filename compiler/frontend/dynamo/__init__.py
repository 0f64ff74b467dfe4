"""Tracing Python with Dynamo, under our own rules. No trace runs the user's code."""
