"""A group of files that share a format and columns, or a query's result, as one SQL relation."""

import csv
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nextitem.duckdb_session import DuckDbSession, build_in_condition
from nextitem.errors import UserError
from nextitem.exporters.tables import EXPORT_HEADERS, build_unguarded_sql
from nextitem.importers.layout import Layout

MAX_LINE_BYTES = 2_000_000
MAX_JSON_BYTES = 16 * 2**20  # in one row
# The row errors that stop an import. Other reasons to skip a row are only counted.
FATAL_ERRORS = {
    "ragged": "does not have as many cells as the first row. Check for a missing cell, an unclosed "
    "quote, or a separator outside quotes",
    "nested": "has a list or an object where one id belongs",
    "uneven": "has lists of different lengths in columns that are read side by side",
}


@dataclass(frozen=True)
class InputFile:
    name: str
    copy: Path  # decompressed and, for text, in UTF-8 with \n line ends
    columns: dict[str, str]  # DuckDB's type by name. Empty for delimited text, which has a layout
    partitions: Mapping[str, str]  # from directories such as event_type=view
    digest: str = ""
    layout: Layout | None = None


@dataclass(frozen=True)
class Table:
    """`source` is SQL with the columns c0, c1..., `file_index`, `row_index` and `row_error`."""

    name: str
    source: str
    names: list[str]
    types: list[str]
    files: Sequence[InputFile] = ()  # empty for a query's result
    layout: Layout | None = None

    @property
    def is_exported(self) -> bool:
        """Whether `nextitem export` wrote it, so that every cell is to be read literally."""
        if self.layout:
            return self.layout.is_exported
        has_header = ",".join(self.names) in EXPORT_HEADERS
        return has_header and bool(self.files) and "JSON" not in self.types

    @property
    def is_headerless(self) -> bool:
        return self.layout is not None and not self.layout.has_header

    def is_nested(self, index: int) -> bool:
        return bool(re.match(r"JSON|STRUCT\(|MAP\(|.*\]$", self.types[index]))

    def build_text_sql(self, index: int) -> str:
        """Return SQL for a cell as text. An empty cell is NULL."""
        cell, column_type = f"c{index}", self.types[index]
        if column_type == "JSON":
            return build_json_text_sql(cell)
        if self.layout and self.layout.is_exported:
            cell = build_unguarded_sql(cell)
        elif self.layout and self.layout.is_padded:
            cell = f"trim({cell})"
        elif self.is_nested(index):
            cell = f"to_json({cell})"
        elif column_type.startswith(("DOUBLE", "FLOAT", "DECIMAL")):
            cell = f"nullif({_build_integral_sql(cell)}, 'nan')"
        elif column_type == "TIMESTAMP WITH TIME ZONE":
            cell = f"make_timestamp(epoch_us({cell})) || 'Z'"
        elif column_type == "BLOB":
            cell = f"decode({cell})"
        return f"nullif(({cell})::VARCHAR, '')"

    def build_json_sql(self, index: int) -> str:
        """Return SQL for a cell as JSON. Text that is a malformed list or object becomes `{}`."""
        if self.is_nested(index):
            return f"c{index}" if self.types[index] == "JSON" else f"to_json(c{index})"
        text = self.build_text_sql(index)
        # NumPy prints a list with spaces in place of commas, and a long one with an ellipsis.
        with_commas = rf"""CASE WHEN contains({text}, ',') THEN {text}
            WHEN contains({text}, '''') THEN regexp_replace({text}, '''\s+''', ''',''', 'g')
            ELSE regexp_replace({text}, '([\d.])\s+', '\1,', 'g') END"""
        return rf"""CASE
            WHEN NOT regexp_matches({text}, '(?s)^(\[.*\]|\{{.*\}})$') THEN to_json({text})
            WHEN json_valid({text}) THEN json({text})
            WHEN regexp_matches({text}, '\s\.\.\.[,\s]') THEN '{{}}'::JSON
            WHEN {text} IS NOT NULL
                THEN coalesce(to_json(try_cast({with_commas} AS VARCHAR[])), '{{}}'::JSON) END"""

    def check_rows(self, session: DuckDbSession, relation: str) -> None:
        """Raise UserError at the first fatal `skip_reason` among this table's loaded rows."""
        is_fatal = build_in_condition("skip_reason", FATAL_ERRORS)
        query = f"SELECT row_index, skip_reason FROM {relation} WHERE {is_fatal}"
        if row := session.fetch_row(query):
            raise UserError(f"{self.format_location(session, row[0])} {FATAL_ERRORS[row[1]]}.")

    def format_location(self, session: DuckDbSession, row_index: int) -> str:
        """Name a row's file and its line or position. This parses the files again."""
        file_index, position = session.fetch_row(f"""SELECT file_index, count(*) FROM {self.source}
            WHERE row_index <= {row_index} GROUP BY 1 ORDER BY 1 DESC""")
        name = self.files[file_index].name if self.files else self.name
        if layout := self.layout:
            path = self.files[file_index].copy
            with path.open(encoding="utf-8") as text, suppress(csv.Error, StopIteration):
                rows = csv.reader(
                    islice(text, layout.skip_count, None),
                    delimiter=layout.separator[0],
                    quotechar=layout.quote or None,
                    escapechar=None if layout.escape == layout.quote else layout.escape,
                )
                cells = next(islice(filter(None, rows), position - 1, None))
                line_breaks = "".join(cells).rstrip().count("\n")
                return f"{name}, line {layout.skip_count + rows.line_num - line_breaks}"
        return f"{name}, row {position}"


def build_json_text_sql(cell: str) -> str:
    """Return SQL for a JSON value as text. Null and the empty string are NULL."""
    number = _build_integral_sql(cell)
    return f"nullif(if(json_type({cell}) = 'DOUBLE', {number}, {cell} ->> '$'), '')"


def _build_integral_sql(number: str) -> str:
    return rf"regexp_replace({number}::VARCHAR, '\.0*$', '')"
