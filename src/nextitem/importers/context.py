"""What the stages of reading event files, or an item file, share, and the summary they fill."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import duckdb
from pydantic_core import to_json

from nextitem.duckdb_session import DuckDbSession, open_session, summarize_error
from nextitem.errors import UserError
from nextitem.importers.options import FileOptions, StoreLookups, escape_unprintable
from nextitem.importers.tables import MAX_JSON_BYTES, MAX_LINE_BYTES
from nextitem.model.data.roles import EventTypeMapping
from nextitem.times import EPOCH

EXAMPLE_COUNT = 3
MAX_EXAMPLE_LENGTH = 600
PARSER_ERRORS = {
    "maximum_object_size": f"is longer than the limit of {MAX_JSON_BYTES:,} bytes",
    "unterminated quote": 'has a quote that is not closed. Inside quotes, write a quote twice ("")',
    "Expected Number of Columns": "has more cells than the first row. Quote cells with a separator",
    "Maximum line size": f"is longer than the limit of {MAX_LINE_BYTES:,} bytes",
    "CSV Error on Line": f"is malformed, or longer than the limit of {MAX_LINE_BYTES:,} bytes",
}


class Summary:
    def __init__(self) -> None:
        self.tables: list[tuple[str, str]] = []  # each line is a label and its text
        self.facts: list[tuple[str, str]] = []
        self.notes: list[str] = []
        self.row_count = 0
        self.skipped: Counter[str] = Counter()  # rows, by reason

    def add_example(self, fields: Mapping[str, Any]) -> None:
        text, limit = to_json(fields).decode(), MAX_EXAMPLE_LENGTH
        self.facts.append(("example", text if len(text) <= limit else f"{text[:limit]}..."))

    def __str__(self) -> str:
        skipped = ", ".join(f"{count:,} {reason}" for reason, count in (+self.skipped).items())
        counts = [("rows", f"{self.row_count:,}"), ("skipped", skipped or "none")]
        notes = [("note", note) for note in dict.fromkeys(self.notes)]
        return "\n".join(
            escape_unprintable(f"Read {text}" if label == "Read" else f"  {label:<10} {text}")
            for label, text in (*self.tables, *counts, *self.facts, *notes)
        )


@dataclass(frozen=True)
class ReadContext:
    """`properties` has the rating scale and date order that were applied, for the store to keep."""

    session: DuckDbSession
    options: FileOptions
    mapping: EventTypeMapping
    store: StoreLookups
    summary: Summary = field(default_factory=Summary)
    properties: dict[str, str] = field(default_factory=dict)
    file_names: dict[str, str] = field(default_factory=dict)  # by the path of each file's copy


@contextmanager
def open_context(
    options: FileOptions, mapping: EventTypeMapping | None = None, store: StoreLookups | None = None
) -> Iterator[ReadContext]:
    """DuckDB's errors about the files become UserError. DuckDB gives their details only as text."""
    with open_session(options.timezone) as session:
        mapping, store = mapping or EventTypeMapping(), store or StoreLookups()
        try:
            yield (context := ReadContext(session, options, mapping, store))
        except duckdb.OutOfMemoryException, duckdb.InterruptException:
            raise
        except duckdb.Error as error:
            message, names = str(error), context.file_names
            copy = next((copy for copy in names if copy in message), "the input")
            if isinstance(error, duckdb.IOException) and copy not in names:
                raise  # about the scratch directory
            name, line = names.get(copy, copy), re.search(r"CSV Error on Line: (\d+)", message)
            location = f"{name}, line {line[1]}" if line else f"A row of {name}"
            for text, cause in PARSER_ERRORS.items():
                if text in message:
                    raise UserError(f"{location} {cause}.") from error
            detail = summarize_error(error).replace(copy, name)
            raise UserError(f"Can't read {name}: {detail}") from error


def format_timestamp(timestamp: int) -> str:
    return (EPOCH + timedelta(microseconds=timestamp)).isoformat().replace("+00:00", "Z")
