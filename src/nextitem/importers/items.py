"""An item file, or a directory of its parts, as validated catalogue updates."""

import re
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial, reduce
from itertools import islice
from operator import or_
from pathlib import Path

import numpy as np
from pydantic_core import from_json, to_json

from nextitem.errors import UserError
from nextitem.importers import item_columns
from nextitem.importers.columns import Column, FlattenedTable, Schema, iterate_leaves
from nextitem.importers.context import EXAMPLE_COUNT, ReadContext, format_timestamp
from nextitem.importers.formats import open_tables
from nextitem.importers.item_columns import ItemColumns, ItemUpdate, Row
from nextitem.importers.names import ID_NAME, ITEM_ID_NAMES, is_named, match_names
from nextitem.importers.options import AmbiguousInputError
from nextitem.importers.queries import run_query
from nextitem.importers.tables import Table
from nextitem.importers.values import (
    ROUNDED_NUMBER,
    build_number_sql,
    infer_time_sql,
    is_timestamp,
)
from nextitem.importers.vendors import ITEM_EXPORTS
from nextitem.limits import MAX_ATTRIBUTES_BYTES, MAX_CATEGORIES, MAX_ID_LENGTH, MAX_TITLE_LENGTH

DECIMAL_NAME = ".*(price|preis|prix|precio|cost|margin|weight|rating).*"
DATE_NAME = "(?i).*(date|day|time|expir|since|_at$|_on$|ed$)"
ISO_OR_NUMBER = r"\d{4}-\d\d-\d\d.*|\d+(\.\d+)?"
IS_LOCAL_DATE = f"time NOT SIMILAR TO '{ISO_OR_NUMBER}'"
LOCAL_NUMBER = r"[\d.\pZ]+,[\d.,]+|\d+(\.\d{3})+"
SERIAL_DATE = re.compile(r"(3[3-9]|4\d)\d{3}$")
TOTALS = ("total", "totals", "grand total")
MAX_CATEGORY_CELLS = 20_000  # distinct cells that are searched for a separator
# RetailRocket's item file is a log of changes to properties.
PROPERTY_LOG_HEADER = ["timestamp", "itemid", "property", "value"]
PROPERTY_LOG_SQL = """SELECT itemid,
    arg_max(value, timestamp::DOUBLE) FILTER (property = 'categoryid') AS category,
    arg_max(value, timestamp::DOUBLE) FILTER (property = 'available') AS available
    FROM input GROUP BY 1 ORDER BY 1"""


class ItemFile:
    """One update for each item. Rows that share an id are joined, and later cells win.

    `event_item_ids` are the items of the same command's event files, or None if it has none.
    """

    def __init__(self, context: ReadContext, path: Path, event_item_ids: Set[str] | None) -> None:
        self._context, self._session, self._options = context, context.session, context.options
        self._spool_path, self._event_item_ids = self._session.generate_path(), event_item_ids
        self._spool_path.touch()
        self.summary, self.properties, self.ids = context.summary, context.properties, set[str]()
        if table := self._open_table(path):
            schema = Schema(context, table)
            self._columns = ItemColumns(schema, self._choose_id_column(schema))
            self._locate = partial(table.format_location, self._session)
            self._load_cells(schema)
            self._write_updates(schema)
        self.summary.facts.append(("items", f"{len(self.ids):,}"))
        for update in islice(self.iterate_updates(), EXAMPLE_COUNT):
            self.summary.add_example(update)
        if self.summary.row_count and not self.ids:
            raise UserError(f"No row has an item id.\n{self.summary}")

    def iterate_updates(self) -> Iterator[ItemUpdate]:
        with self._spool_path.open("rb") as spool:
            yield from map(from_json, spool)

    def _open_table(self, path: Path) -> Table | None:
        options = item_options = replace(self._options, sql=None)
        if self._event_item_ids is not None:  # these describe the events, and are only hints here
            item_options = replace(options, separator=None, header=None)
        tables = open_tables(replace(self._context, options=item_options), [path])
        if tables and len(tables[0].names) == 1 and item_options != options:
            tables = open_tables(replace(self._context, options=options), [path])
        if tables and (options.items_sql or tables[0].names == PROPERTY_LOG_HEADER):
            return run_query(self._context, tables, options.items_sql or PROPERTY_LOG_SQL)
        if len(tables) > 1:
            cause = f"{tables[0].name} and {tables[1].name} have different columns."
            raise UserError(f"{cause} Import them one at a time, or join them with --items-sql.")
        return next(iter(tables), None)

    def _choose_id_column(self, schema: Schema) -> Column:
        """Take the named or the standard column, unless only another matches the events."""
        options, known_ids, leaves = self._options, self._event_item_ids, schema.leaves
        name, shared = options.id_column, options.item_column
        is_shared_name = shared and not shared.isdecimal() and schema.find_columns(shared)
        if known_ids is None or is_shared_name:  # --item-column is about the events, if any
            name = name or shared
        if options.items_sql and schema.find_columns("item_id"):
            name = name or "item_id"
        if schema.table.is_headerless and (shared or options.separator):
            name = name or "1"
        if name and (column := schema.resolve_option("id", name)):
            return column
        standard = [leaves[i] for i in match_names([c.name for c in leaves], ITEM_ID_NAMES)]
        matches = schema.match_export(ITEM_EXPORTS)[1].get("id") or standard
        columns = [column for column in leaves if is_named(column.name, ID_NAME)]
        samples = {column: schema.get_values(column) for column in matches + columns}
        # A column that repeats its values or is mostly empty, such as a parent's id, is not the id.
        min_count = max(map(len, samples.values()), default=0) / 4
        candidates = [c for c in samples if c in matches or len(set(samples[c])) >= min_count]
        if len(candidates) > 1 or (candidates and not matches):
            ids = self._context.store.get_event_item_ids() if known_ids is None else known_ids
            hits = {
                c: len({v.removesuffix(".0") for v in samples[c]} & set(ids)) for c in candidates
            }
            best = max(hits, key=hits.__getitem__)
            if hits[best] > 2 * max((hits[c] for c in matches if c != best), default=0):
                # A feed of new items may only refer to stored ones, so alone it is a question.
                matches = [best] if known_ids or matches == [best] else matches and [*matches, best]
        if len(matches) != 1:
            cause = f"{schema.table.name}: which column has the ids by which events name the items?"
            choices = schema.list_choices("id", list(dict.fromkeys(matches or leaves)))
            raise AmbiguousInputError(cause, choices=choices)
        return matches[0]

    def _load_cells(self, schema: Schema) -> None:
        """Create `cells`, with a JSON column v0, v1... for each of `_paths`."""
        columns, table = self._columns, schema.table
        flattened = FlattenedTable(schema, [columns.id_column])  # other paths gather their values
        self._paths: dict[Column, tuple[str, ...]] = {}  # where a column's values are in its JSON
        cells: list[str] = []
        for column in dict.fromkeys(sum(columns.roles.values(), list(columns.attributes))):
            sql, self._paths[column] = flattened.build_container_sql(column)
            sql = sql if column.keys else _build_cell_sql(schema, column)
            cells.append(f"({sql})::VARCHAR AS v{len(cells)}")
        item = schema.build_id_sql(columns.id_column, flattened.build_text_sql(columns.id_column))
        is_nested = flattened.build_is_nested_sql(columns.id_column)
        self._session.execute(f"""CREATE TABLE cells AS SELECT row_index, {item} AS item,
            coalesce(row_error, if({is_nested}, 'nested', NULL)) AS skip_reason,
            {", ".join(cells)} FROM {flattened.source}""")
        table.check_rows(self._session, "cells")
        query = f"SELECT item FROM cells WHERE item SIMILAR TO '{ROUNDED_NUMBER}'"
        is_chosen = self._options.id_column or self._options.items_sql or table.is_exported
        if not is_chosen and (rounded := self._session.fetch_row(query)):
            cause = f"Ids such as {rounded[0]} lost digits in a spreadsheet. Which is the id?"
            raise AmbiguousInputError(cause, choices=schema.list_choices("id", schema.leaves))

    def _write_updates(self, schema: Schema) -> None:
        columns, summary, roles = self._columns, self.summary, self._columns.roles
        used = {role: roles[role] for role in ("id", "title", "blocked")}
        used["categories"] = roles["category"] + roles["fallback"]
        used["available"] = [c for role in item_columns.AVAILABILITY_ROLES for c in roles[role]]
        schema.add_to_summary(columns.export.name, used | {"attributes": [*columns.attributes]})
        convert_row, dates = item_columns.convert_exported_row, {}
        if not schema.table.is_exported:
            categories = self._session.fetch_column(f"""SELECT time FROM
                {self._build_texts_sql(roles["category"])} GROUP BY 1 ORDER BY min(n)
                LIMIT {MAX_CATEGORY_CELLS}""")
            if questions := list(columns.find_questions(categories)):
                raise AmbiguousInputError(*(f"{schema.table.name}: {text}" for text in questions))
            convert_row, dates = columns.convert_row, self._parse_dates(schema)
        with self._spool_path.open("wb") as spool:
            for row_index, item_id, rows in self._join_rows(schema):
                for column in dates:
                    for row in (row for row in rows if isinstance(row.get(column), str)):
                        row[column] = dates[column].get(row[column], row[column])
                try:
                    updates = [convert_row(item_id, row) for row in rows]
                    update = max(updates, key=lambda variant: variant.get("available", True))
                    spool.write(_encode_update(update))
                except ValueError as error:
                    raise UserError(f"{self._locate(row_index)}: {error}") from error
                self.ids.add(item_id)
        joined_count = summary.row_count - summary.skipped.total() - len(self.ids)
        summary.skipped["joined to another row of their item"] = joined_count

    def _join_rows(self, schema: Schema) -> Iterator[tuple[int, str, list[Row]]]:
        """Yield each item's last row index, id and joined row, or a product's variants."""
        columns, layout, summary = self._columns, schema.table.layout, self.summary
        is_literal, has_variants = schema.table.is_exported, bool(columns.roles["handle"])
        query = "SELECT item FROM cells GROUP BY 1 HAVING count(*) > 1"
        repeated_ids = set(self._session.fetch_column(query))  # only these wait in memory
        pending: defaultdict[str, list[tuple[int, Row]]] = defaultdict(list)
        rows = self._iterate_rows()
        if has_variants or columns.roles["parent"]:
            rows = _fill_variant_rows(list(rows), columns)
        header = columns.id_column.name if layout and layout.has_header and not is_literal else None
        for row_index, item_id, row in rows:
            summary.row_count += 1
            is_total = not is_literal and (item_id or "").lower() in TOTALS
            if not item_id or item_id == header:
                summary.skipped["repeating the header" if item_id else "with no item"] += 1
            elif is_total and not columns.get_cells(row, "title"):
                summary.skipped["of totals"] += 1
            elif has_variants or item_id in repeated_ids:
                pending[item_id].append((row_index, row))
            else:
                yield row_index, item_id, [row]
        skus = [c for c in columns.attributes if is_named(c.name, ".*sku|variant.*id")]
        for item_id, entries in pending.items():
            variants = [row for _, row in entries]
            if not has_variants:  # rows with different SKUs are variants too
                joined = reduce(or_, variants)
                has_skus = any(len({str(r[c]) for r in variants if c in r}) > 1 for c in skus)
                variants = [joined | row for row in variants] if has_skus else [joined]
            yield entries[-1][0], item_id, variants

    def _iterate_rows(self) -> Iterator[tuple[int, str | None, Row]]:
        cells = ", ".join(f"coalesce(v{index}, 'null')" for index in range(len(self._paths)))
        for row_index, item_id, text in self._session.iterate_rows(f"""SELECT row_index, item,
            '[' || concat_ws(',', {cells}) || ']' FROM cells WHERE skip_reason IS NULL"""):
            row = {}
            for (column, keys), value in zip(self._paths.items(), from_json(text), strict=True):
                if keys:
                    value = [leaf for path, leaf in iterate_leaves(value) if path == keys]
                if value is not None and value != "" and value == value:  # NaN differs from itself
                    row[column] = value
            yield row_index, item_id, row

    def _build_texts_sql(self, columns: list[Column]) -> str:
        """Return a relation of these columns' strings as `time`, with their row indices as `n`."""
        cells = ", ".join(f"v{list(self._paths).index(column)}" for column in columns)
        return f"""(SELECT n, cell ->> '$' AS time FROM (SELECT row_index AS n,
            unnest([{cells}]::VARCHAR[]) AS cell FROM cells) WHERE starts_with(cell, '"'))"""

    def _parse_dates(self, schema: Schema) -> dict[Column, dict[str, str]]:
        """For each column of dates that are not ISO 8601, map its cells to ISO 8601."""
        columns, serial_dates = [], {}
        for column in self._columns.attributes:
            values = schema.get_values(column)
            if values and re.match(DATE_NAME, column.name) and all(map(SERIAL_DATE.match, values)):
                days = np.arange(33_000, 50_000)  # a spreadsheet's day numbers, from 1990 to 2036
                iso_days = (np.datetime64("1899-12-30") + days).astype(str).tolist()
                serial_dates[column] = dict(zip(map(str, days), iso_days, strict=True))
            values = [value for value in values if not re.fullmatch(ISO_OR_NUMBER, value)]
            # A size such as 10/12/14 has no year, and its column no date's name.
            year = "" if re.match(DATE_NAME, column.name) else r"\d{4}"
            dates = [v for v in values[:100] if re.search(year, v) and is_timestamp(column.name, v)]
            columns += [column] if 2 * len(dates) > len(values[:100]) else []
        if not columns:
            return serial_dates
        texts = f"(FROM {self._build_texts_sql(columns)} WHERE {IS_LOCAL_DATE})"
        labels = ", ".join(column.label for column in columns)
        sql = infer_time_sql(self._context, texts, self._locate, f"{labels}: ")
        rows = self._session.execute(f"""SELECT time, parsed, make_timestamptz(parsed)::DATE::TEXT
            FROM (SELECT DISTINCT time, {sql} AS parsed FROM {texts}) WHERE parsed NOT NULL""")
        iso_dates = {text: format_timestamp(t) if ":" in text else date for text, t, date in rows}
        return serial_dates | dict.fromkeys(columns, iso_dates)


def _build_cell_sql(schema: Schema, column: Column) -> str:
    """Return SQL for a cell as JSON: a string from delimited text, and any value otherwise."""
    table, position = schema.table, column.position
    if table.types[position] not in ("VARCHAR", "BLOB", "TIMESTAMP WITH TIME ZONE"):
        return f"to_json(c{position})"
    text, values = table.build_text_sql(position), schema.get_values(column)
    if not table.is_exported:
        text = rf"nullif(nullif(trim({text}), '\N'), 'NULL')"
    if is_named(column.name, DECIMAL_NAME) and re.search(r"\d,\d", " ".join(values)):
        number = build_number_sql(text, values, table.layout)  # filters compare only numbers
        is_localized = f"{text} SIMILAR TO '{LOCAL_NUMBER}' AND isfinite({number})"
        text = f"if({is_localized}, ({number})::VARCHAR, {text})"
    return f"to_json({text})"


def _fill_variant_rows(
    rows: list[tuple[int, str | None, Row]], columns: ItemColumns
) -> Iterator[tuple[int, str | None, Row]]:
    """Fill a variant's empty cells from its product's row.

    Shopify's product is the first row of a handle. WooCommerce's is a parent's SKU, or `id:41`.
    """
    products: dict[str, Row] = {}
    for _, _, row in reversed(rows):
        numbers = [f"id:{number}" for number in columns.get_cells(row, "product_number")]
        products |= dict.fromkeys(columns.get_cells(row, "handle", "sku") + numbers, row)
    status_columns = columns.roles["published"] + columns.roles["visibility"]
    for row_index, item_id, row in rows:
        key = next(iter(columns.get_cells(row, "handle", "parent")), None)
        if columns.roles["handle"]:  # a numeric SKU has a guard, and a row may add only an image
            sku = None if columns.id_column in columns.roles["handle"] else item_id
            is_variant = columns.get_cells(row, "title", "price", "stock")
            item_id = re.sub(r"^'(?=\d)", "", sku) if sku else key if is_variant else None
        for column, value in products.get(key or "", {}).items():
            if column in status_columns and item_columns.parse_flag(str(value)) is False:
                row = row | {column: value}  # the variants of a draft are unpublished too
            elif column not in row and is_named(column.name, columns.export.inherited):
                row = row | {column: value}
        yield row_index, item_id, row


def _encode_update(update: ItemUpdate) -> bytes:
    """Return the update as a line of JSON. Raises ValueError if it exceeds a limit."""
    line, categories = to_json(update, inf_nan_mode="null") + b"\n", update.get("categories", ())
    if len(line) > MAX_ID_LENGTH:
        for name, value, limit, unit in (
            ("the id", update["item_id"], MAX_ID_LENGTH, "characters"),
            ("the title", update.get("title", ""), MAX_TITLE_LENGTH, "characters"),
            ("the item", categories, MAX_CATEGORIES, "categories"),
            ("a category", max(categories, key=len, default=""), MAX_ID_LENGTH, "characters"),
            ("the attributes", to_json(update.get("attributes")), MAX_ATTRIBUTES_BYTES, "bytes"),
        ):
            if len(value) > limit:
                raise ValueError(f"{name} may have at most {limit:,} {unit}.")
    return line
