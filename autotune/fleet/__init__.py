"""Tuning on the GPUs of a Ray cluster.

In the user's process, `search` runs the usual tuner once for each kind of GPU, on `programs` whose trials go through
a `site` to the `cluster`. That talks to the `relay`, a child process that holds Ray's connection and shares the work
out. Each GPU has one actor, a `station`, whose own child process runs the `timer`.
"""
