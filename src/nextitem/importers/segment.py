"""Reads an archive of Segment messages with the code that reads posted ones."""

from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any

from pydantic_core import from_json

from nextitem import segment
from nextitem.importers.columns import Column, Schema
from nextitem.importers.event_columns import FIELDS, CellQuery
from nextitem.importers.names import has_event_role
from nextitem.times import parse_event_timestamp

CALL_TYPES = {"track", "identify", "alias", "group", *segment.VIEW_CALLS}
KEYS_BY_ROLE = {
    "user": (*segment.USER_KEYS, *segment.ANONYMOUS_KEYS, *segment.PREVIOUS_KEYS),
    "item": ("properties",),
    "time": segment.TIME_KEYS,
    "type": ("type", "event"),
    "event_id": segment.MESSAGE_KEYS,
}
SPOOL_FIELDS = ["user", "visitor", "item", "parsed_time", "type", "event_id", "recommendation_id"]
SPOOL_FIELDS += ["value", "order_id", "quantity", "currency"]


def find_message_columns(schema: Schema) -> dict[str, list[Column]] | None:
    """Return the columns that are read in each role, or None if the table is not an archive."""
    names = set(schema.table.names)
    calls = {call for column in schema.find_columns("type") for call in schema.get_values(column)}
    id_keys = {*segment.ANONYMOUS_KEYS, *(segment.USER_KEYS if calls else segment.MESSAGE_KEYS)}
    is_flat = any(n.startswith("properties.") or has_event_role(n, ["item"]) for n in names)
    if is_flat or not names & id_keys or not (calls & CALL_TYPES if calls else "event" in names):
        return None
    columns = schema.top_level
    return {role: [c for c in columns if c.name in keys] for role, keys in KEYS_BY_ROLE.items()}


def convert_archive(schema: Schema) -> CellQuery:
    """Write a row for each event, login and other message, and return the query that reads them."""
    types = {"row_index": "BIGINT", "skip_reason": "VARCHAR"} | {n: FIELDS[n] for n in SPOOL_FIELDS}
    relation = schema.session.load_rows(_iterate_rows(schema), types)
    return CellQuery(relation, {name: f'"{name}"' for name in SPOOL_FIELDS}, "skip_reason")


def _iterate_rows(schema: Schema) -> Iterator[tuple[Any, ...]]:
    table, mapping = schema.table, schema.context.mapping
    get_item_ids = cache(schema.context.store.get_catalogue_ids)
    members = ", ".join(
        f"""'"{name}":' || {schema.json_sql.get(i) or f"to_json({table.build_text_sql(i)})"}"""
        for i, name in enumerate(table.names)
        if name in chain(*KEYS_BY_ROLE.values())
    )
    query = f"SELECT row_index, row_error, concat_ws(',', {members}) FROM {table.source}"
    for row_index, skip_reason, text in schema.session.iterate_rows(query):
        events, login, time = [], None, None
        try:
            message = from_json(f"{{{text}}}" if skip_reason is None else "{}")
            events = segment.extract_events(message, mapping, lambda item: item in get_item_ids())
            if not events and (login := segment.extract_merge(message)):
                times = filter(None, map(message.get, segment.TIME_KEYS))
                time = next(map(parse_event_timestamp, times), None)
        except ValueError:
            skip_reason = "in malformed messages"
        for event in events:
            ids = (None, event.user_id) if event.anonymous else (event.user_id, None)
            yield row_index, None, *ids, *event[1:7], event.order_id, event.quantity, event.currency
        if not events:
            visitor, user = login or (None, None)
            skip_reason = skip_reason or ("that join two ids" if login else "with no item")
            yield row_index, skip_reason, user, visitor, None, time, *[None] * 7
