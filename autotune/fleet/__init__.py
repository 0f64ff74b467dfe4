"""Tuning on the GPUs of a Ray cluster.

In the user's process, `tuning` runs the usual tuner once for each kind of GPU (`kind_search`), on `programs` whose
trials go through a `site` to the `cluster`. That talks to the `relay`, a child process that holds Ray's connection and
shares the work out (`dispatch`). Each GPU has one actor, a `station`, whose own child runs the `timer`.
"""
