"""The notebook: magics, live progress and report cards. The only importer of IPython.

`%%compile` is in `magics`: `cell` runs its body, `model_call` finds the model, `live` shows the progress and `card` the
report. `profiling/`, `comparing/` and `exploring/` hold the other features. All HTML comes from `templates/` through
`rendering`, and `views` tells `autotune` where to find it.
"""
