"""Errors, files, torch's private names and other helpers that know nothing of graphs."""
