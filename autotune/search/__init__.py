"""The two-level search: each kernel alone, then the whole model.

`tuning` starts a search for what is not `stored` as finished, with a `budget` and the `costs` of its steps. The `tuner`
runs both levels on one of the `sites`. For kernels, `kernel_level` resumes a `kernel_study` over each one's `space`,
and `kernel_search` shares the time out among them. For the model, `model_search` races the `plans` that a
`model_study` proposes. `studies` sets Optuna up, `archive` copies trials to a storage, and `importance` ranks knobs.
"""
