"""What a compilation did and gained, and its progress while it runs.

`report` has the data and its text, with `precision` for narrow layers, and `reporting` fills it in. A `live` report
follows a model's later calls, and a `job_report` adds up several. `progress` goes to the `terminal` or to a notebook,
whose displays are found through `views`.
"""
