"""Reads event and item files with DuckDB. What is not certain is a question, never a guess.

`inputs.read_inputs` is the entry point. `formats` opens files as `tables`, `queries` applies
`--sql`, and `columns` samples the result. Roles come from `names` and `vendors`. Events then pass
through `event_columns` (or `segment`), `questions`, `event_rows` and `events`; items through
`item_columns` and `items`. All share a `context`. Every row is validated before any is handed on.
"""

from nextitem.importers.inputs import Inputs, read_for_training, read_inputs, read_user_ids
from nextitem.importers.options import AmbiguousInputError, FileOptions

__all__ = [
    "AmbiguousInputError",
    "FileOptions",
    "Inputs",
    "read_for_training",
    "read_inputs",
    "read_user_ids",
]
