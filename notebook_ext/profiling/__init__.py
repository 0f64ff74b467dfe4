"""The `%profile` magic and its views.

`magics` reads the line, and `running` runs the code, repeating only what `lone_call` finds. `view` shows the result,
with the lines that `heat` chooses and the `roofline` chart.
"""
