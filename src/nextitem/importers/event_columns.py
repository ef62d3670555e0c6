"""Assigns roles to the columns of an event table, and builds the SQL that reads them."""

import re
from typing import NamedTuple

from nextitem.duckdb_session import build_in_condition, quote_literal
from nextitem.errors import UserError
from nextitem.importers import names
from nextitem.importers.columns import Column, FlattenedTable, Schema, is_mostly
from nextitem.importers.names import EVENT_NAMES, NULL_WORDS, is_named
from nextitem.importers.values import build_number_sql, is_timestamp
from nextitem.importers.vendors import EVENT_EXPORTS
from nextitem.model.data.roles import EventRole

OPTION_ROLES = ("item", "user", "time", "type", "rating", "value")  # each has --<role>-column
NUMBER_ROLES = ("rating", "value", "quantity", "price", "discount")
ORDER_ROLES = ("user", "time", "type", "currency", "status", "cancelled_at")  # equal on all lines
TIME_OF_DAY = r"\s*\d\d?:\d\d"
STATUS_PUNCTUATION = "^wc-|[^a-z0-9]"  # WooCommerce prefixes each status with `wc-`
# The words for a missing value, where they differ from NULL_WORDS. NA may be a real id.
NULL_WORDS_BY_ROLE = {
    "user": [*{*NULL_WORDS} - {"NA"}, "guest", "Guest", "GUEST", "anonymous", "unknown", "Unknown"],
    "item": names.NULL_IDS,
    "order_id": [*NULL_WORDS, "0", "-1"],
}
# The columns of the table `cells` that a file may fill, with their SQL types.
FIELDS = {
    **dict.fromkeys(("user", "item", "type", "time", "visitor", "event_id"), "VARCHAR"),
    **dict.fromkeys(("recommendation_id", "order_id", "currency"), "VARCHAR"),
    **dict.fromkeys(("value", "rating", "quantity"), "DOUBLE"),
    "line_value": "DOUBLE",  # the value if the row is a purchase or a refund
    "parsed_time": "BIGINT",  # in place of `time`
    "is_reversed": "BOOLEAN",  # the row's order is cancelled or refunded
    "line_group": "BIGINT",  # lines of an order are added only within one group
}


class CellQuery(NamedTuple):
    source: str  # a relation with the column `row_index`
    fields: dict[str, str]  # SQL for each of FIELDS that the table has
    skip_reason: str  # SQL that is NULL if the row is an event


class EventColumns:
    """`roles` has the column that is read in each role. `ties` has the roles that several fit."""

    def __init__(self, schema: Schema) -> None:
        options = schema.context.options
        self.schema, self.options, self.mapping = schema, options, schema.context.mapping
        self.export, export_columns = schema.match_export(EVENT_EXPORTS)
        self.default_type = options.event_type or self.export.event_type
        self.roles: dict[str, Column] = {}
        self.ties: dict[str, list[Column]] = {}
        for role in OPTION_ROLES:
            name = options.get_column(role)
            if name is not None and (column := schema.resolve_option(role, name)):
                if column in self.roles.values():
                    raise UserError(f"Two options name the same column, {column.name}.")
                self.roles[role] = column
        for role in EVENT_NAMES:
            if options.get_column("user" if role == "visitor" else role) is None:
                matches = export_columns[role] if role in export_columns else self._match_role(role)
                if len(matches) > 1 and role in OPTION_ROLES:
                    self.ties[role] = matches
                elif matches and matches[0] not in self.roles.values():
                    self.roles[role] = matches[0]
        value, price = self.roles.get("value"), self.roles.get("price")
        if not options.value_column and value and price and len(value.parent) < len(price.parent):
            del self.roles["value"]  # the order's total, outside lines that have their own prices
        if "time" in self.roles:
            self._join_date_and_time(self.roles["time"])

    def list_unread(self) -> list[Column]:
        return [column for column in self.schema.leaves if column not in self.roles.values()]

    def get_values(self, role: str) -> list[str]:
        return self.schema.get_values(self.roles.get(role))

    def is_about_event(self, column: Column) -> bool:
        """Whether a column is on the path to the item, and not in an object such as `device`."""
        item = self.roles.get("item")
        return not column.keys or bool(item and f"{item.parent}.".startswith(f"{column.parent}."))

    def has_timestamps(self, column: Column) -> bool:
        values = self.schema.get_values(column)[:100]
        return 2 * sum(is_timestamp(column.name, value) for value in values) > len(values)

    def _match_role(self, role: str) -> list[Column]:
        columns, get_values = self.list_unread(), self.schema.get_values
        if role in ("status", "cancelled_at"):  # where rows have types, a refund has its own row
            is_purchase = self.mapping.get_role(self.default_type) is EventRole.PURCHASE
            is_typed = "type" in self.roles and not self.export.event_type
            if is_typed or not (is_purchase if self.default_type else "order_id" in self.roles):
                return []
        if role not in ("user", "item", "visitor"):
            columns = list(filter(self.is_about_event, columns))
        if role in ("time", "type", "rating"):  # within a product, these describe the product
            columns = [c for c in columns if not is_named(c.parent, f".*{names.ITEM_NOUN}s?")]
        indices = names.match_names([column.name for column in columns], EVENT_NAMES[role])
        matches = [columns[index] for index in indices]
        if role in NUMBER_ROLES:  # a rating may be "PG-13", and a price "$$"
            is_numeric = re.compile(r"\W*([A-Z]{3} ?)?\d").match
            matches = [c for c in matches if any(map(is_numeric, get_values(c) or ["0"]))]
        # In a query's result, the standard name is deliberate.
        standard = [c for c in matches if c.name in (role, f"{role}_id", "timestamp")]
        return standard if standard and self.options.sql else matches

    def _join_date_and_time(self, column: Column) -> None:
        """Add the role `date` if the date and the time of day are in two columns."""
        if is_mostly(TIME_OF_DAY, self.get_values("time")):
            dates = list(filter(self.has_timestamps, self.list_unread()))
            if len(dates := [c for c in dates if is_named(c.name, ".*date")] or dates) == 1:
                self.roles["date"] = dates[0]
        elif not is_mostly(".*:", self.get_values("time")):
            for other in self.schema.find_columns(column.name.lower().replace("date", "time")):
                if is_mostly(TIME_OF_DAY, self.schema.get_values(other)):
                    self.roles |= {"date": column, "time": other}

    def build_query(self) -> CellQuery:
        roles, export, is_exported = self.roles, self.export, self.schema.table.is_exported
        text = dict.fromkeys([*EVENT_NAMES, "date"], "NULL::VARCHAR")
        for role in roles:
            words = [*NULL_WORDS_BY_ROLE.get(role, NULL_WORDS), *export.null_words]
            is_null = build_in_condition(f'"{role}"', () if is_exported else words)
            text[role] = f'if({is_null}, NULL, "{role}")'
        layout = self.schema.table.layout
        number = {r: build_number_sql(text[r], self.get_values(r), layout) for r in NUMBER_ROLES}
        cells = text | number
        fields = {role: cells[role] for role in ("user", "type", *roles) if role in FIELDS}
        if "anonymous" in roles:
            is_anonymous = f"lower(anonymous) SIMILAR TO '1|{names.TRUE_WORDS}'"
            fields["visitor"] = f"if({is_anonymous}, {text['user']}, {text['visitor']})"
            fields["user"] = f"if({is_anonymous}, NULL, {text['user']})"
        if "date" in roles:
            fields["time"] = f"{text['date']} || coalesce(' ' || {text['time']}, '')"
        elif is_mostly(r"\d+,\d+$", self.get_values("time")):
            fields["time"] = f"replace({text['time']}, ',', '.')"
        name = text["type"] if is_exported else f"nullif(trim({text['type']}), '')"
        if codes := "".join(f" WHEN '{c}' THEN '{word}'" for c, word in export.type_codes.items()):
            name = f"CASE {name} {codes} ELSE {name} END"
        default = quote_literal(self.default_type) if self.default_type else "NULL"
        fields["type"] = f"coalesce({name}, {default})"
        if "order_id" in roles:  # a row that lists its lines is a whole order, or a copy of one
            fields["line_group"] = "if(item_listed, -1 - row_index, file_index)"
        if "value" in roles:  # an order's total is not repeated for each of its items
            fields["value"] = f"if(value_listed OR element_index = 0, {number['value']}, NULL)"
        if "price" in roles:
            total = f"{number['price']} * coalesce({number['quantity']}, 1)"
            total = f"round({total} - coalesce({number['discount']}, 0), 6)"
            fields["line_value"] = f"if({text['value']} IS NULL, {total}, NULL)"
        if export.name.startswith("Segment") and "value" in roles:  # its views have a value too
            total = fields.get("line_value", "NULL")
            fields["line_value"] = f"coalesce({fields.pop('value')}, {total})"
        amounts = " ".join(self.get_values("value") + self.get_values("price"))
        if "currency" in roles or re.search("[A-Z]{3}", amounts):  # as in "3000 JPY"
            code = f"regexp_extract(coalesce({text['value']}, {text['price']}), '[A-Z]{{3}}')"
            fields["currency"] = f"coalesce(upper(trim({text['currency']})), nullif({code}, ''))"
        status = f"regexp_replace(lower({text['status']}), '{STATUS_PUNCTUATION}', '', 'g')"
        if roles.keys() & {"status", "cancelled_at"}:
            is_reversed = f"{status} SIMILAR TO '{names.REVERSED_ORDER}'"
            fields["is_reversed"] = f"{text['cancelled_at']} IS NOT NULL OR {is_reversed}"
        skip_reason = f"""coalesce(row_error, CASE
            WHEN coalesce({text["user"]}, {text["visitor"]}) IS NULL THEN 'with no user'
            WHEN {text["item"]} IS NULL THEN 'with no item' WHEN is_nested THEN 'nested'
            WHEN is_header THEN 'repeating the header'
            WHEN {status} SIMILAR TO '{names.DRAFT_ORDER}' THEN 'of draft orders' END)"""
        return CellQuery(self._build_source(), fields, skip_reason)

    def _build_source(self) -> str:
        """Return a relation with a text column named after each role."""
        roles, schema, layout = self.roles, self.schema, self.schema.table.layout
        flattened = FlattenedTable(schema, roles.values())
        cells, inherited, is_header = [], [], []
        # Many exports fill an order's own columns on its first line only.
        has_gaps = len(self.get_values("user")) < len(self.get_values("item"))
        is_unknown_file = not (self.export.name or schema.table.is_exported)
        is_sparse = "order_id" in roles and "visitor" not in roles and is_unknown_file and has_gaps
        has_order = "NOT " + build_in_condition("order_id", NULL_WORDS_BY_ROLE["order_id"])
        for role, column in roles.items():
            text = flattened.build_text_sql(column)
            text = text if role in (*NUMBER_ROLES, "time") else schema.build_id_sql(column, text)
            is_listed = flattened.build_is_listed_sql(column)
            cells.append(f'{text} AS "{role}", {is_listed} AS {role}_listed')
            if layout and layout.has_header and column.name in layout.names:
                is_header.append(f"c{column.position} = {quote_literal(column.name)}")
            if is_named(column.name, self.export.inherited) or (is_sparse and role in ORDER_ROLES):
                inherited.append(f"""coalesce("{role}", first_value("{role}" IGNORE NULLS) OVER (
                    PARTITION BY file_index, order_id, if({has_order}, 0, row_index)
                    ORDER BY row_index)) AS "{role}" """)
        ids = [roles[role] for role in ("user", "visitor", "item") if role in roles]
        source = f"""(SELECT file_index, row_index, element_index, row_error, {", ".join(cells)},
            {" OR ".join(map(flattened.build_is_nested_sql, ids))} AS is_nested,
            {" AND ".join(is_header) or "false"} AS is_header FROM {flattened.source})"""
        filled = f"""(SELECT * REPLACE ({", ".join(inherited)}) FROM {source}
            ORDER BY row_index, element_index)"""
        return filled if inherited else source
