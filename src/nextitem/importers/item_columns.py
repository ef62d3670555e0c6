"""Assigns roles to the columns of an item table, and converts a row to a catalogue update."""

import re
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

from pydantic_core import from_json

from nextitem.importers.columns import MAX_CATEGORICAL, Column, Schema
from nextitem.importers.names import FALSE_WORDS, ITEM_NAMES, TRUE_WORDS, is_named, match_names
from nextitem.importers.options import format_question
from nextitem.importers.vendors import ITEM_EXPORTS
from nextitem.limits import MAX_CATEGORIES, MAX_TITLE_LENGTH
from nextitem.times import DAY, UNTIMED, parse_timestamp

ItemUpdate = dict[str, Any]  # `item_id`, and the fields of the item that its row states
Row = dict[Column, Any]  # without empty cells; text, or any value from JSON and Parquet

AVAILABILITY_ROLES = ("available", "stock", "published", "visibility", "hidden", "expires")
ROLES_BY_OPTION = {
    "title": ["title"],
    "category": ["category", "fallback"],
    "available": ["available", "stock", "tracked", "oversold"],
}
AVAILABLE_WORDS = (
    "available(fororder)?|instock|preorder|(on)?backorder|limitedavailability|lowstock|continue"
    "|active|enabled|publish(ed)?|visible|catalog|search"
)
WITHDRAWN_WORDS = "(un|not)available|outofstock|soldout|discontinued|inactive|disabled|draft"
WITHDRAWN_WORDS += "|ausverkauft|[eé]puis[eé]|agotado|esgotado|esaurito|uitverkocht"
UNLISTED_WORDS = "archived|unlisted|unpublished|private|hidden|deny|pending|future|trash|deleted"
AVAILABILITY_NAME = (  # a name that is not standard, but suggests availability
    ".*(a[ck]ti[vf]|enabl|disabl|online|publi|visib|sichtbar|statu[st]|stock|avail|dispon|verfügbar"
    "|lieferbar|bestand|qty|quantit|inventory|onhand|delet|archiv|discontinu|soldout|hidden|retired"
    "|voorraad|existencia|estoque|giacenz|остат|наличи"
    "|sellable|sale?able|purchasable|orderable|forsale|listed|canbe|allow).*|(is)?(live|sold|state)"
)
NAME_WITH_COMMAS = r"(.* > )?([^,;]+, )+[^,;]+ (&|and) [^,;]+"  # as in "Toys, Games & Puzzles"
USE_SQL = ('--items-sql "SELECT ... FROM input"', "filter or convert the rows")


class ItemColumns:
    """`roles` has the columns in each role, and `attributes` the name that each other one gets."""

    def __init__(self, schema: Schema, id_column: Column) -> None:
        self.schema, self.id_column, options = schema, id_column, schema.context.options
        self.export, self._export_roles = schema.match_export(ITEM_EXPORTS)
        _, position, keys = id_column
        columns = [column for column in schema.top_level if column.position != position]
        # Beside a nested id, such as variants.sku, the fields of its own object count too.
        for _, leaf_position, leaf_keys in schema.leaves if keys else ():
            if leaf_position == position and leaf_keys[: len(keys)][:-1] == keys[:-1] != leaf_keys:
                path = leaf_keys[: len(keys)]
                columns.append(Column(f"{id_column.parent}.{path[-1]}", position, path))
        columns = [column for column in dict.fromkeys(columns) if column != id_column]

        self.roles: defaultdict[str, list[Column]] = defaultdict(list)
        names = [re.sub(r"\(.*\)", "", column.name) for column in columns]  # as in `Active (0/1)`
        for role, patterns in ITEM_NAMES.items():
            matches = [columns[index] for index in match_names(names, patterns)]
            self.roles[role] = [
                column for column in matches if self._is_valid_for_role(column, role)
            ]
        if schema.table.is_headerless:  # id, title and categories, as in MovieLens
            self.roles |= {"title": columns, "category": columns[1:] if len(columns) == 2 else []}
        self.roles |= self._export_roles | {"title": self.roles["title"][:1], "id": [id_column]}
        for role, replaced_roles in ROLES_BY_OPTION.items():
            if (name := options.get_column(role)) is not None:
                self.roles |= {replaced: [] for replaced in replaced_roles}
                if not (column := schema.resolve_option(role, name)):
                    self.roles |= {r: [] for r in AVAILABILITY_ROLES if role == "available"}
                else:
                    is_inverted = is_named(column.name, *ITEM_NAMES["hidden"])
                    self.roles["hidden" if is_inverted and role == "available" else role] = [column]

        consumed = {column for role in (*ROLES_BY_OPTION, "blocked") for column in self.roles[role]}
        self.attributes = {
            column: re.sub(r":(token|float)(_seq)?$", "", (column.name, *column.keys)[-1])
            for column in columns
            if column not in consumed and not is_named(column.name, self.export.private)
        }
        self.attributes |= dict.fromkeys(self.roles["handle"], "Handle")
        if self.roles["sale_price"]:
            self.attributes |= {c: "list_price" for c in self.roles["price"] if c.name == "price"}
        self._has_availability = any(self.roles[role] for role in (*AVAILABILITY_ROLES, "tracked"))
        self._separator = options.category_separator or self.export.category_separator

    def _is_valid_for_role(self, column: Column, role: str) -> bool:
        values = set(self.schema.get_values(column))
        if role == "title" and is_named(column.name, "description"):  # only a shop's short label
            return all(len(value) <= MAX_TITLE_LENGTH // 4 for value in values)
        if role in ("published", "hidden", "blocked"):  # `published` may also be a year
            has_word = any(_parse_word(value) is not None for value in values)
            return has_word or all(is_named(value, "[01]0?") for value in values)
        return True

    def find_questions(self, category_cells: list[str]) -> Iterator[str]:
        """`category_cells` are distinct. If they show their separator, it is used from here on."""
        schema, options = self.schema, self.schema.context.options
        if not self._separator and (cell := self._infer_separator(category_cells)):
            yield format_question(
                f"does a cell such as {cell[:80]!r} hold one category or several?",
                ("--category-separator TEXT", "several, separated by this text, such as , or ;"),
                ("--category-separator none", "one"),
                USE_SQL,
            )
        if options.accept_unread or options.items_sql or options.available_column == "none":
            return
        for column in () if self.export.name else [*self.attributes, *self.roles["available"]]:
            if self._is_possible_availability(column, values := set(schema.get_values(column))):
                cause = f"{column.label} may say whether an item is available"
                cause += f": {schema.format_samples(column)}."
                flags = set(map(parse_flag, values))  # codes such as 1 and 2 need a query
                choices = schema.list_choices("available", [column] * (False in flags))
                yield format_question(cause, *choices, USE_SQL, ("--accept-unread", "it does not"))

    def _is_possible_availability(self, column: Column, values: set[str]) -> bool:
        flags = {parse_flag(v) for v in values if not is_named(v, "new|used|refurbished")}
        is_code = len(values) > 1 and all(re.fullmatch(r"\d|\D{1,30}", value) for value in values)
        is_status = is_code and flags and is_named(column.name, ".*(statu[st]|online|visib).*")
        if column in self.roles["available"] + self.roles["stock"]:
            return bool(is_status) and flags == {True} and "2" in values
        is_flag_name = is_named(column.name, "(is)?(active|enabled|visible)", *ITEM_NAMES["hidden"])
        if is_flag_name or any(column in self.roles[role] for role in AVAILABILITY_ROLES):
            return None in flags
        if is_named(column.name, *ITEM_NAMES["available"], *ITEM_NAMES["stock"]):
            return False  # --available-column names another
        if len(values) <= MAX_CATEGORICAL and any(
            is_named(v, WITHDRAWN_WORDS, "archived") for v in values
        ):
            return True
        has_flags = False in flags or any(map(_parse_word, values))
        return bool(is_status or has_flags) and is_named(column.name, AVAILABILITY_NAME)

    def _infer_separator(self, cells: list[str]) -> str | None:
        """A part that recurs in another cell shows a separator. Else return a doubtful cell."""
        cells = [cell for cell in cells if not cell.startswith(("[", "'"))]
        lists = [c for c in cells if re.search("[,;]", c) and not re.fullmatch(NAME_WITH_COMMAS, c)]
        marks = {mark for cell in lists for mark in ",;" if mark in cell}
        if not marks or any("|" in cell for cell in cells):
            return None
        counts = Counter(part for cell in cells for part in set(re.split(" *[,;] *", cell)))
        parts = {part for cell in lists for part in re.split(" *[,;] *", cell)}
        if len(marks) == 1 and any(counts[part] > 1 for part in parts):
            self._separator = marks.pop()
            return None
        return lists[0]

    def convert_row(self, item_id: str, row: Row) -> ItemUpdate:
        """Raises ValueError, with a message that continues the row's location."""
        update: ItemUpdate = {"item_id": item_id}
        for title in self.get_cells(row, "title")[:1]:
            update["title"] = unicodedata.normalize("NFC", str(title).strip())
        columns = [column for column in self.roles["category"] if column in row]
        # A fallback is a product type, or else a taxonomy's number, which names nothing.
        fallbacks = (c for c in self.roles["fallback"] if not str(row.get(c, 0)).isdecimal())
        if columns := columns or list(fallbacks):
            names = (name for c in columns for name in self._parse_categories(c, row[c]))
            update["categories"] = list(dict.fromkeys(names))
        if self._has_availability and (is_available := self._read_availability(row)) is not None:
            update["available"] = is_available
        for flag in self.get_cells(row, "blocked"):
            update["blocked"] = bool(parse_flag(str(flag)))
        attributes = {name: row[c] for c, name in self.attributes.items() if c in row}
        nested = attributes.get("attributes")
        if isinstance(nested := parse_json(nested) if isinstance(nested, str) else nested, dict):
            attributes = {k: v for k, v in attributes.items() if k != "attributes"} | nested
        if self.export.name:  # filters and the console know these two by their standard names
            periods = [str(period).split("/") for period in self.get_cells(row, "sale_period")]
            is_on_sale = all(_has_passed(p[0]) and not _has_passed(p[-1]) for p in periods)
            prices = self.get_cells(row, *(["sale_price"] if is_on_sale else []), "price")
            images = self.get_cells(row, "variant_image", "image")
            for name, values in (("price", prices), ("image", images)):
                if values and name not in map(str.lower, attributes):
                    attributes[name] = values[0]
        return update | {"attributes": attributes} if attributes else update

    def get_cells(self, row: Row, *roles: str) -> list[Any]:
        return [v for role in roles for c in self.roles[role] for v in _list_scalars(row.get(c))]

    def _read_availability(self, row: Row) -> bool | None:
        """Return None if the row does not say."""
        flags: defaultdict[str, list[bool | None]] = defaultdict(list)
        for role in ("available", "stock", "published", "visibility", "hidden", "oversold"):
            for column in self.roles[role]:
                values = [parse_flag(str(value)) for value in _list_scalars(row.get(column))]
                if None in values and role in ("available", "stock"):
                    raise ValueError(
                        f"{column.label} is {str(row[column])[:80]!r}. Write true, false or a "
                        "count, or give --available-column with another column or none."
                    )
                flags[role] += [max(values, key=bool)] if values else []
        verdicts = [flag is not False for flag in flags["published"] + flags["visibility"]]
        verdicts += [*map(bool, flags["available"]), *(not flag for flag in flags["hidden"])]
        verdicts += [not _has_passed(date) for date in self.get_cells(row, "expires")]
        is_untracked = self.roles["tracked"] and not self.get_cells(row, "tracked")
        if flags["available"] or is_untracked or any(flags["oversold"]):  # stock does not decide
            return all(verdicts)
        if "stock" in self._export_roles and not flags["stock"] and all(verdicts):
            return None  # published, but with unknown stock
        return all([*verdicts, *flags["stock"]]) if verdicts or flags["stock"] else None

    def _parse_categories(self, column: Column, cell: Any) -> list[str]:
        """An item in `Clothing > Hats` is in `Clothing` too."""
        text, separator = str(cell), self._separator or "|"
        if not isinstance(cell, str) or (text[0] == "[" and (cell := parse_json(text)) is not None):
            paths = list(map(str, _list_scalars(cell)))
        elif re.fullmatch(r"\[?'.*'\]?", text):  # a Python list, from pandas or RecBole
            paths = [single or double for single, double in re.findall(r"'(.*?)'|\"(.*?)\"", text)]
        elif column.name.endswith(":token_seq") and "|" not in text:
            paths = text.split(" ")
        else:
            pattern = "(?!)" if separator == "none" else rf"(?<!\\){re.escape(separator)}"
            paths = [part.replace(f"\\{separator}", separator) for part in re.split(pattern, text)]
        paths = [unicodedata.normalize("NFC", path).strip() for path in paths]
        levels = (path.split(" > ")[: MAX_CATEGORIES + 1] for path in paths if path)
        return [name for names in levels for name in accumulate(names, "{} > {}".format)]


def convert_exported_row(item_id: str, row: Row) -> ItemUpdate:
    """Convert a row of `nextitem export items` to exactly what was stored."""
    update = {column.name: value for column, value in row.items()} | {"item_id": item_id}
    types: dict[str, type] = {"categories": list, "attributes": dict}
    types |= dict.fromkeys(("available", "blocked", "deleted"), bool)
    for name in update.keys() & types:
        text = str(update[name])
        update[name] = parse_flag(text) if types[name] is bool else parse_json(text)
        if not isinstance(update[name], types[name]):
            raise ValueError(f"{name} is {text[:80]!r}, which is no JSON {types[name].__name__}.")
    if "categories" in update:  # a block of an id that is not in the catalogue has none
        update["categories"] = list(map(str, update["categories"]))
        update["added"] = parse_timestamp(update["added"]) if "added" in update else UNTIMED
    return {k: v for k, v in update.items() if v or k not in ("blocked", "deleted")}


def parse_json(text: str) -> Any:
    """Return None unless `text` is strict JSON. Unlike orjson, pydantic keeps long integers."""
    with suppress(ValueError):
        return from_json(text, allow_inf_nan=False)


@lru_cache(maxsize=1024)
def parse_flag(text: str) -> bool | None:
    """Parse a word or a stock count. WooCommerce writes an apostrophe before -1."""
    if re.fullmatch(r"'?-?\d[\d.,]*\+?", text):
        return "-" not in text and bool(text.strip("0.,+'"))
    return _parse_word(text)


def _parse_word(text: str) -> bool | None:
    if is_named(text, TRUE_WORDS, AVAILABLE_WORDS):
        return True
    return False if is_named(text, FALSE_WORDS, WITHDRAWN_WORDS, UNLISTED_WORDS) else None


def _has_passed(date: Any) -> bool:
    """A date with no time of day lasts until its end."""
    return parse_timestamp(date) + DAY * (len(str(date)) <= 10) <= time.time_ns() // 1000


def _list_scalars(cell: Any) -> list[Any]:
    """Amazon nests lists of categories, and shops' APIs make each an object with a name."""
    if isinstance(cell, list):
        return [value for element in cell for value in _list_scalars(element)]
    if isinstance(cell, dict):
        return _list_scalars(cell.get("name", cell.get("title")))
    return [] if cell is None else [cell]
