"""Jobs: pipelines, methods, cells and scripts, whose Python runs as it is while its modules are compiled.

While a `job` is `running`, `calls_private` shows it each outermost call of a module. `methods` has an object's methods
run as a job, and `holdings` finds and names the modules that an object holds. `examples` runs a job ahead of its first
call, where that is harmless.
"""
