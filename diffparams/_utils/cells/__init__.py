"""How a Model or a record shows: its findings, and below them a tree of its tensors.

`leaves` lists what a value holds, `measures` reads each tensor once, and `tree` arranges the
results by name. `as_html` and `as_text` lay out the same `Cell`. This package knows no particular
type: `_tools/views` registers the findings of each result, and how to open a Model.
"""
