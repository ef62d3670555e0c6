"""A table's columns, nested ones included, with sample values and the SQL that reads them."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import from_json

from nextitem.duckdb_session import quote_literal
from nextitem.errors import UserError
from nextitem.importers import names
from nextitem.importers.context import ReadContext
from nextitem.importers.options import format_question
from nextitem.importers.tables import Table, build_json_text_sql
from nextitem.importers.vendors import KnownExport

SAMPLE_ROWS = 1_000
SAMPLE_CHARACTERS = 4_000_000
MAX_CATEGORICAL = 50  # a column with at most this many distinct values is categorical
MAX_PATH_KEYS = 8
MAX_PATHS = 4_000  # keys may be ids
MAX_CHOICES = 100
# A JSON object, or a list as JSON, Python or NumPy prints it. An id such as [new] is neither.
STRUCTURED_TEXT = r"""(?s)\{\s*("|\}$)|\[\s*(\]$|["'{\d-].*\]$|.*,.*\]$)"""
JSON_IN_STRING = r'"(\{|\[\{?)\\"'
INTEGRAL_FLOAT = r"(-?\d+)[.,]0+"


class Column(NamedTuple):
    name: str  # as an option names it
    position: int  # of the table's column that it is, or lies within
    keys: tuple[str, ...] = ()  # the path within that column

    @property
    def parent(self) -> str:
        """The path of the object that holds it. A flattened file's names are paths too."""
        return self.name.rpartition(".")[0]

    @property
    def label(self) -> str:
        return f"column {self.name}" if self.name == str(self.position + 1) else self.name


class Schema:
    """`samples` has non-empty values of every leaf: a column of scalars or of lists of scalars."""

    def __init__(self, context: ReadContext, table: Table) -> None:
        self.context, self.session, self.table = context, context.session, table
        self.top_level = [Column(name, position) for position, name in enumerate(table.names)]
        self.samples: dict[Column, list[str]] = {}
        self.json_sql: dict[int, str] = {}  # by position, for the columns that are read as JSON
        for column, cells in zip(self.top_level, self._fetch_cells(), strict=True):
            self._add_samples(column, cells)
        self.leaves = sorted(self.samples, key=lambda column: len(column.keys))

    def _fetch_cells(self) -> list[list[str]]:
        table, source = self.table, f"FROM {self.table.source} WHERE row_error IS NULL"
        texts = [
            f"c{i}::VARCHAR" if column_type == "JSON" else f"try({table.build_text_sql(i)})"
            for i, column_type in enumerate(table.types)
        ]
        rows, size = [], 0
        query = f"SELECT {', '.join(texts)} {source} LIMIT {SAMPLE_ROWS}"
        for row in self.session.iterate_rows(query, 16):
            rows.append(row)
            if (size := size + sum(len(cell or " ") for cell in row)) > SAMPLE_CHARACTERS:
                break
        cells = [[row[i] for row in rows if row[i] is not None] for i in range(len(texts))]
        # A sorted file starts with one value of a flag, so add the whole file's frequent values.
        positions = [
            position
            for position, values in enumerate(cells)
            if not names.has_event_role(table.names[position], ("user", "item", "time", "type"))
            and (len(set(values)) <= MAX_CATEGORICAL or re.match(STRUCTURED_TEXT, values[0]))
        ]
        if positions and (len(rows) == SAMPLE_ROWS or size > SAMPLE_CHARACTERS):
            aggregates = ", ".join(
                f"approx_top_k({texts[i]}, {2 * MAX_CATEGORICAL})" for i in positions
            )
            for i, values in enumerate(self.session.fetch_row(f"SELECT {aggregates} {source}")):
                cells[positions[i]] += values or ()
        return cells

    def _add_samples(self, column: Column, cells: list[str]) -> None:
        table, position, cell = self.table, column.position, f"c{column.position}"
        is_structured = is_mostly(STRUCTURED_TEXT, cells) and not table.is_exported
        if not (table.is_nested(position) or is_structured):
            if mark := _find_list_separator(column.name, cells):
                ids = f"string_split(trim({table.build_text_sql(position)}, '{{}} '), '{mark}')"
                self.json_sql[position] = f"""to_json([trim(id, '" ') FOR id IN {ids}])"""
                cells = [part.strip("{} ") for text in cells for part in text.split(mark)]
            header = None if table.is_headerless else column.name  # joined files repeat it
            self.samples[column] = [text for text in cells if text != header]
            return
        self.json_sql[position] = table.build_json_sql(position)
        if table.types[position] == "JSON" and any(re.match(JSON_IN_STRING, c) for c in cells):
            # Warehouses export a JSON column as a string.
            inner = f"if(regexp_matches({cell}, '^{JSON_IN_STRING}'), {cell} ->> '$', NULL)"
            self.json_sql[position] = f"coalesce(try_cast({inner} AS JSON), {cell})"
            cells = [from_json(text) if re.match(JSON_IN_STRING, text) else text for text in cells]
        values_by_path = defaultdict(list)
        for keys, value in iterate_leaves(list(map(_parse_sample, cells))):
            values_by_path[keys].append(str(value))
        path_limit = max(1, MAX_PATHS - len(self.samples))
        for keys, values in islice((values_by_path or {(): []}).items(), path_limit):
            self.samples[Column(".".join((column.name, *keys)), position, keys)] = values

    def add_to_summary(self, export: str, used: Mapping[str, Sequence[Column]]) -> None:
        """List every column: under its role in `used`, or else as unread."""
        roles = [f"{role} = {' + '.join(c.label for c in cs)}" for role, cs in used.items() if cs]
        prefixes = tuple(f"{column.name}." for columns in used.values() for column in columns)
        unread = [c.label for c in self.samples if not f"{c.name}.".startswith(prefixes)]
        lines = self.context.summary.tables
        lines.append(("Read", self.table.name + (export and f" as {export}")))
        lines += [("used", ", ".join(roles)), ("unread", ", ".join(unread) or "none")]

    def get_values(self, column: Column | None) -> list[str]:
        """Return the samples that are not words for a missing value."""
        values = self.samples.get(column, []) if column else []
        return [value for value in values if value not in names.NULL_WORDS]

    def build_id_sql(self, column: Column, text: str) -> str:
        """Wrap `text` so that 17850.0 is 17850 if all ids are floats, as pandas writes them."""
        table = self.table
        ids = [v for v in self.get_values(column) if not names.is_named(v, "(grand)?totals?")]
        is_float = ids and all(re.fullmatch(INTEGRAL_FLOAT, value) for value in ids)
        if not is_float or table.is_exported or (table.files and not table.layout):
            return text  # JSON and Parquet distinguish numbers from text
        return rf"regexp_replace({text}, '^{INTEGRAL_FLOAT}$', '\1')"

    def find_columns(self, name: str) -> list[Column]:
        """Return the columns with this name or path. A path need not occur in the samples."""
        columns = list(dict.fromkeys([*self.top_level, *self.leaves]))
        normalized = names.normalize_name(name) or None
        matches = [column for column in columns if column.name == name]
        if matches := matches or [c for c in columns if names.normalize_name(c.name) == normalized]:
            return matches
        for column in self.top_level:
            keys = tuple(name.removeprefix(f"{column.name}.").split("."))
            can_nest = column.position in self.json_sql or not self.samples[column]
            if name.startswith(f"{column.name}.") and can_nest and len(keys) <= MAX_PATH_KEYS:
                return [Column(name, column.position, keys)]
        return []

    def match_export(
        self, exports: Sequence[KnownExport]
    ) -> tuple[KnownExport, dict[str, list[Column]]]:
        """Return the first export whose whole signature matches, and its column for each role."""
        paths = [column.name for column in (*self.top_level, *self.leaves)]
        for export in exports:
            patterns = export.signature.split()
            if all(any(names.is_named(path, pattern) for path in paths) for pattern in patterns):
                columns = {}
                for role, role_names in export.names_by_role.items():
                    matches = [column for name in role_names for column in self.find_columns(name)]
                    columns[role] = sorted(matches, key=lambda c: c not in self.samples)[:1]
                return export, columns
        return KnownExport(), {}

    def resolve_option(self, role: str, name: str) -> Column | None:
        """Return the column that `--<role>-column NAME` selects, or None for "none"."""
        if name == "none" and name not in self.table.names:
            return None
        # An item's path may occur only in later rows. If in none, no row has an item.
        matches = self.find_columns(name)
        matches = [c for c in matches if c in self.samples or not c.keys or role == "item"]
        if name.isdecimal():
            matches = [column for column in self.top_level if str(column.position + 1) == name]
        if len(matches) != 1:
            cause = f"{self.table.name} has {len(matches) or 'no'} columns named {name!r}."
            choices = self.list_choices(role, matches or self.leaves)
            raise UserError(format_question(cause, *choices))
        return matches[0]

    def list_choices(self, role: str, columns: Sequence[Column]) -> list[tuple[str, str]]:
        """Return the option that gives `role` to each column, with that column's samples."""
        choices = []
        for column in columns[:MAX_CHOICES]:
            is_unique = self.table.names.count(column.name) <= 1 and not column.name.isdecimal()
            name = shlex.quote(column.name) if is_unique else column.position + 1
            choices.append((f"--{role}-column {name}", self.format_samples(column)))
        return choices

    def format_samples(self, column: Column) -> str:
        values = list(dict.fromkeys(self.samples.get(column, ())))
        return ", ".join(repr(value[:40]) for value in values[:4]) or "(empty)"


class FlattenedTable:
    """SQL that follows paths into nested cells, with a row for each element of a list on the way.

    Lists at one depth are read side by side, as a session's items and their times are. Any other
    value is repeated for each element. `source` has the table's own columns and `element_index`,
    which is 0 only for the first row that is made of each of the table's.
    """

    def __init__(self, schema: Schema, columns: Iterable[Column]) -> None:
        self._schema, table = schema, schema.table
        self._nodes: dict[tuple[int, tuple[str, ...]], str] = {}  # SQL names by position and keys
        self.source = f"(SELECT *, 0 AS element_index, false AS is_expanded FROM {table.source})"
        paths = [c[1:] for c in columns if c.keys or c.position in schema.json_sql]
        for depth in range(max((len(keys) + 1 for _, keys in paths), default=0)):
            level = dict.fromkeys((i, keys[:depth]) for i, keys in paths if len(keys) >= depth)
            cells = []
            for index, (position, keys) in enumerate(level):
                value, _ = self.build_container_sql(Column("", position, keys))
                in_list = self.build_is_listed_sql(Column("", position, keys[:-1]))
                node = self._nodes[position, keys] = f"p{depth}_{index}"
                cells.append(f"({value}) AS {node}_json, {in_list} AS {node}_in_list")
            self._add_columns(cells)
            self._expand_lists([self._nodes[path] for path in level])

    def build_text_sql(self, column: Column) -> str:
        """Return SQL for a cell as text. An empty cell is NULL."""
        node, table = self._nodes.get(column[1:]), self._schema.table
        return build_json_text_sql(node) if node else table.build_text_sql(column.position)

    def build_container_sql(self, column: Column) -> tuple[str, tuple[str, ...]]:
        """Return SQL for JSON that has an unexpanded column's values, and their path within it."""
        schema, (position, keys) = self._schema, column[1:]
        for depth in reversed(range(len(keys))):
            if node := self._nodes.get((position, keys[:depth])):
                pointer = "/" + keys[depth].replace("~", "~0").replace("/", "~1")
                return f"{node} -> {quote_literal(pointer)}", keys[depth + 1 :]
        return schema.json_sql.get(position) or schema.table.build_json_sql(position), keys

    def build_is_nested_sql(self, column: Column) -> str:
        """Return SQL for whether a cell is still a list or an object."""
        node = self._nodes.get(column[1:])
        return f"starts_with({node}, '[') OR starts_with({node}, '{{')" if node else "false"

    def build_is_listed_sql(self, column: Column) -> str:
        """Return SQL for whether a cell is a list's element, as opposed to a repeated value."""
        node = self._nodes.get(column[1:])
        return f"{node}_listed" if node else "false"

    def _add_columns(self, cells: Iterable[str], replacements: str = "") -> None:
        self.source = f"(SELECT * {replacements}, {', '.join(cells)} FROM {self.source})"

    def _expand_lists(self, nodes: list[str]) -> None:
        # A list that is unrelated to one already expanded stays a list, and is refused as 'nested'.
        self._add_columns(
            f"""if(starts_with({node}_json, '[') AND ({node}_in_list OR NOT is_expanded),
                {node}_json -> '$[*]', NULL) AS {node}_list"""
            for node in nodes
        )
        lengths = ", ".join(f"nullif(len({node}_list), 0)" for node in nodes)
        self._add_columns(
            f"""unnest(range(greatest(1, {lengths}))) AS {node}_index,
                unnest({node}_list) AS {node}_element, len({node}_list) AS {node}_length,
                if({node}_list IS NULL, {node}_json, NULL) AS {node}_scalar"""
            for node in nodes
        )
        lengths = ", ".join(f"nullif({node}_length, 0)" for node in nodes)
        replacements = f"""REPLACE (element_index + {nodes[0]}_index AS element_index,
            is_expanded OR coalesce(greatest({lengths}) > 1, false) AS is_expanded,
            if(least({lengths}) <> greatest({lengths}), 'uneven', row_error) AS row_error)"""
        cells = """coalesce({0}_scalar, {0}_element) AS {0},
            {0}_in_list OR {0}_length IS NOT NULL AS {0}_listed"""
        self._add_columns(map(cells.format, nodes), replacements)


def iterate_leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each non-empty scalar within `value`, with its path. A path runs through lists."""
    if isinstance(value, list):
        for element in value:
            yield from iterate_leaves(element, keys)
    elif isinstance(value, dict):
        for key, child in value.items() if len(keys) < MAX_PATH_KEYS else ():
            yield from iterate_leaves(child, (*keys, key))
    elif value is not None and value != "":
        yield keys, value


def is_mostly(pattern: str, values: Sequence[str]) -> bool:
    """Whether `pattern` matches the start of more than half of the values."""
    return 2 * sum(map(bool, map(re.compile(pattern).match, values))) > len(values)


def _find_list_separator(name: str, cells: Sequence[str]) -> str | None:
    """In a column such as `items`, a list may be `a|b`, `a, b` or PostgreSQL's `{a,b}`."""
    if not names.is_named(name, names.ITEM_LIST):
        return None
    marks = "|;, " if names.is_named(name, ".*(ids|list)") else "|;,"  # titles have spaces
    return next((m for m in marks if 10 * sum(m in cell for cell in cells) > len(cells)), None)


def _parse_sample(cell: str) -> Any:
    with suppress(ValueError):  # also raised for excessive nesting
        return from_json(cell)
    # Approximate, for a Python list. A list of objects stays whole, to be asked about.
    pattern = r"[^\[\],'\s][^\[\],']*" if re.search("[,']", cell) else r"[^\[\]\s]+"
    return cell if "{" in cell else re.findall(pattern, cell)
