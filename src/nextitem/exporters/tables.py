"""Tables written as CSV or Parquet, atomically and in bounded memory."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from numpy.typing import NDArray

from nextitem.duckdb_session import open_session, quote_identifier, quote_literal
from nextitem.errors import UserError
from nextitem.times import UNTIMED

# An "attribute" is text, except that a plain number such as -5 gets no formula guard.
ColumnType = Literal["text", "attribute", "integer", "number", "boolean", "time"]
BatchWriter = Callable[[Mapping[str, Sequence[Any] | NDArray[Any]]], None]

EVENT_COLUMNS: Mapping[str, ColumnType] = {
    "user_id": "text",
    "item_id": "text",
    "timestamp": "time",
    "type": "text",
    "event_id": "text",
    "recommendation_id": "text",
    "value": "number",
    "anonymous": "boolean",
    "order_id": "text",
    "quantity": "number",
    "currency": "text",
}
ITEM_COLUMNS: Mapping[str, ColumnType] = {
    "item_id": "text",
    "title": "text",
    "categories": "text",  # a JSON list
    "available": "text",
    "blocked": "text",
    "attributes": "text",  # a JSON object
    "added": "time",
    "deleted": "text",
}
# The importer recognises exported files by these. Event files may end after column 6 or 7.
EXPORT_HEADERS = {",".join(ITEM_COLUMNS)} | {
    ",".join(list(EVENT_COLUMNS)[:column_count]) for column_count in (6, 7, len(EVENT_COLUMNS))
}

COPY_OPTIONS = {
    ".csv": "FORMAT csv, COMPRESSION none",
    ".csv.gz": "FORMAT csv, COMPRESSION gzip",
    ".parquet": "FORMAT parquet, COMPRESSION zstd",
}
SQL_TYPES = {"integer": "BIGINT", "number": "DOUBLE", "boolean": "BOOLEAN", "time": "BIGINT"}

# A cell that a spreadsheet would evaluate is guarded with a leading apostrophe.
FORMULA = r"[\s\pZ]*[-=+@\t\r\n\x{ff0d}\x{ff1d}\x{ff0b}\x{ff20}]"
PLAIN_NUMBER = r"-?\d+(\.\d+)?([eE][-+]?\d+)?"
# Files that are imported again also guard text that looks guarded, and ids such as 1.0.
REVERSIBLY_GUARDED = rf"'*({FORMULA}|\d+[.,]0+$)"


def build_unguarded_sql(cell: str) -> str:
    """Return SQL that removes the guard from a cell of an exported CSV file."""
    pattern = quote_literal(f"^'{REVERSIBLY_GUARDED}")
    is_guarded = f"starts_with({cell}, '''') AND regexp_matches({cell}, {pattern})"
    return f"if({is_guarded}, {cell}[2:], {cell})"


@contextmanager
def write_table(path: Path, columns: Mapping[str, ColumnType]) -> Iterator[BatchWriter]:
    """Yield a function that appends a batch of rows. `path` is replaced only on success.

    Args:
        path: The output file. Its suffix selects the format.
        columns: The type of each column, in output order. A batch maps these names to sequences
            of equal length. A "time" value is microseconds since 1970, or UNTIMED.
    """
    suffix = next((suffix for suffix in COPY_OPTIONS if path.name.lower().endswith(suffix)), None)
    if suffix is None:
        raise UserError(f"{path} must end in {', '.join(COPY_OPTIONS)}, which sets its format.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"Can't write {path}: it must be a file in a writable directory.")
    partial_path = path.absolute().with_name(f".{uuid4().hex}.partial")
    with open_session() as session:
        guard = REVERSIBLY_GUARDED if columns in (EVENT_COLUMNS, ITEM_COLUMNS) else FORMULA
        cells, spool_types = [], {}
        for index, (name, column_type) in enumerate(columns.items()):
            sql = _build_cell_sql(f"c{index}", column_type, None if suffix == ".parquet" else guard)
            cells.append(f"{sql} AS {quote_identifier(name)}")
            spool_types[f"c{index}"] = SQL_TYPES.get(column_type, "VARCHAR")
        with session.open_spool(spool_types) as (relation, write_columns):
            yield lambda batch: write_columns([batch[name] for name in columns])
        try:
            session.execute(f"""COPY (SELECT {", ".join(cells)} FROM {relation})
                TO {quote_literal(partial_path)} ({COPY_OPTIONS[suffix]})""")
            with partial_path.open("rb") as output:
                os.fsync(output.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def _build_cell_sql(cell: str, column_type: ColumnType, guard: str | None) -> str:
    """`guard` matches the CSV cells that get an apostrophe. It is None for Parquet."""
    if column_type == "time":
        timestamp = f"nullif({cell}, {UNTIMED})"
        if guard is None:
            return f"make_timestamptz({timestamp})"
        return f"strftime(make_timestamp({timestamp}), '%Y-%m-%dT%H:%M:%S.%fZ')"
    if column_type in SQL_TYPES:
        return cell
    text = f"nullif({cell}, '')"
    if guard is None:
        return text
    needs_guard = f"regexp_matches({cell}, {quote_literal(f'^({guard})')})"
    if column_type == "attribute":
        needs_guard += f" AND NOT regexp_full_match({cell}, '{PLAIN_NUMBER}')"
    return f"if({needs_guard}, '''' || {cell}, {text})"
