"""Event files, validated, deduplicated and sorted, as events for the store or a training log."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import sha256
from itertools import compress, islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nextitem.errors import UserError
from nextitem.importers.context import EXAMPLE_COUNT, ReadContext, format_timestamp, open_context
from nextitem.importers.event_rows import ADDED_LINE, EventRows
from nextitem.importers.formats import open_tables
from nextitem.importers.names import ID_NAME, is_named
from nextitem.importers.options import AmbiguousInputError, FileOptions
from nextitem.importers.queries import has_order_by, has_overlapping_files, run_query
from nextitem.importers.questions import QuestionFinder, check_event_types
from nextitem.importers.tables import Table
from nextitem.importers.values import ROUNDED_NUMBER, describe_invalid_time
from nextitem.model.aggregation import orders
from nextitem.model.data.events import Event
from nextitem.model.data.roles import EventRole
from nextitem.times import MIN_TIMESTAMP, UNTIMED, get_max_timestamp
from nextitem.training.dataset import EventLog

OPTIONAL_FIELDS = Event._fields[4:]
EVENTS_PER_FETCH = 200_000
MAX_LISTED_TYPES = 40
MIN_EVENTS_AS_EVIDENCE = 1_000  # that a column's result is implausible
MIN_ORDERS_AS_EVIDENCE = 3
# The options that do not change the events, and so are no part of an import's digest.
IRRELEVANT_OPTIONS = "(id|title|available)column|category.*|itemssql|acceptunread"


class ImportIdentity(NamedTuple):
    digest: str  # of the files' contents and the options with which they are read
    file_digests: list[str]

    @property
    def repeats_digest(self) -> str:
        """Registered if the import stores untimed rows as new events, whatever they look like."""
        return f"repeats:{self.digest}"


def read_identity(paths: Sequence[Path], options: FileOptions) -> ImportIdentity:
    with open_context(options) as context:
        return _compute_identity(open_tables(context, paths), options)


def _compute_identity(tables: Sequence[Table], options: FileOptions) -> ImportIdentity:
    digests = [file.digest for table in tables for file in table.files]
    values = [item for item in vars(options).items() if not is_named(item[0], IRRELEVANT_OPTIONS)]
    return ImportIdentity(sha256(repr((digests, values)).encode()).hexdigest(), digests)


class EventFiles:
    """The events of one command's files: by user id, then by time, with ties in file order.

    `logins` has each visitor id, a user id that it logged in as, and the latest time that it did.
    """

    def __init__(self, context: ReadContext, paths: Sequence[Path]) -> None:
        session, options = context.session, context.options
        self._session, self._mapping = session, context.mapping
        tables = open_tables(context, paths)
        self.identity = _compute_identity(tables, options)
        if sql := options.sql if tables else None:
            tables = [run_query(context, tables, sql)]
        self.is_exported = all(table.is_exported for table in tables)
        rows = EventRows(context, tables)
        self.summary, self.properties = context.summary, context.properties
        self.logins = rows.logins
        self.columns = list(rows.columns.values())
        self._optional_fields = [name for name in OPTIONAL_FIELDS if name in rows.fields]
        self._encode_rows(rows)
        self._sort_and_deduplicate()
        self._fill_summary()
        if sql:
            if not (any("time" in c.roles for c in self.columns) or has_order_by(session, sql)):
                raise UserError(
                    "The query's result has no `timestamp` column, so the order of its rows is the "
                    "order of the events. Add that column, or end the query in ORDER BY row_index."
                )
            if self.summary.skipped[ADDED_LINE] and has_overlapping_files(session):
                raise UserError(
                    "The files share rows, and a query's result is one file, in which the copies "
                    "would be added up as lines of an order. Import the files one at a time."
                )
        if not self.is_exported and (questions := list(self._check_result(options))):
            raise AmbiguousInputError(*questions)

    def has_role(self, role: EventRole) -> bool:
        return role in map(self._mapping.get_role, self._types)

    def iterate_chunks(self, size: int) -> Iterator[list[Event]]:
        """Yield lists of about `size` events. A user's events are never split."""
        fetch_arrays, defaults = self._session.fetch_arrays, Event._field_defaults
        item_ids = np.array(self._all_item_ids, object)
        types = np.array([name or None for name in self._types], object)
        create_event = partial(tuple.__new__, Event)  # twice as fast as calling the class
        for first, last in self._split_users(0, self.user_count, EVENTS_PER_FETCH):
            start, end = self._offsets[[first, last]]
            arrays = fetch_arrays(f"FROM events WHERE rowid >= {start} AND rowid < {end}")
            users = fetch_arrays(f"FROM users WHERE rowid >= {first} AND rowid < {last}")["id"]
            arrays["user"], arrays["item"] = users[arrays["user"] - first], item_ids[arrays["item"]]
            arrays["type"] = types[arrays["type"]]
            for user_range in self._split_users(first, last, size):
                rows = slice(*self._offsets[list(user_range)] - start)
                fields = [
                    arrays[name][rows].tolist() if name in arrays else repeat(defaults[name])
                    for name in ("user", "item", "time", "type", *OPTIONAL_FIELDS)
                ]
                yield list(map(create_event, zip(*fields, strict=False)))

    def build_log(self, history_limit: int) -> EventLog:
        """Return the log that training would read from a store with only these events."""
        if not self.event_count:
            return EventLog.from_sequences([])
        query = "SELECT user, item, time, type FROM events"
        users, items, times, types = self._session.fetch_arrays(query).values()
        roles = np.array(list(map(self._mapping.get_role, self._types)), np.uint8)[types]
        mask = roles != EventRole.PASSIVE
        if self.has_role(EventRole.REFUND):
            is_excluded = np.fromiter(self._mark_returns(), bool) | (roles == EventRole.REFUND)
            pairs = users.astype(np.int64) << 32 | items
            mask &= ~orders.find_unresolvable_events(pairs, roles, is_excluded)
            mask &= np.array(list(map(bool, self._all_item_ids)))[items]
        indices = np.flatnonzero(mask)
        if "order_id" in self._optional_fields:
            query = "SELECT if(order_id IS NULL, 0, hash(order_id)) AS key FROM events"
            keys = self._session.fetch_arrays(query)["key"] * (roles == EventRole.PURCHASE)
            times = orders.align_order_times(users, times, keys)
            indices = indices[np.lexsort((times[indices], users[indices]))]
        is_used = np.bincount(items[indices], minlength=len(self._all_item_ids)) > 0
        item_ids = list(compress(self._all_item_ids, is_used))
        offsets = np.append(0, np.unique(users[indices], return_counts=True)[1].cumsum())
        items = (np.cumsum(is_used, dtype=np.int32) - 1)[items[indices]]
        arrays = offsets, items, times[indices], roles[indices]
        return EventLog(item_ids, *arrays, history_limit=history_limit)

    def _mark_returns(self) -> Iterator[bool]:
        for events in self.iterate_chunks(1):
            lines = orders.match_refunds(events, self._mapping)
            returned = {id(line.purchase) for line in lines if line.is_returned}
            yield from (id(event) in returned for event in events)

    def _split_users(self, user: int, end_user: int, size: int) -> Iterator[tuple[int, int]]:
        """Yield ranges of user indices that have at most `size` events, or else one user."""
        while user < end_user:
            stop = int(self._offsets.searchsorted(self._offsets[user] + size, "right")) - 1
            yield user, (user := min(end_user, max(user + 1, stop)))

    def _encode_rows(self, rows: EventRows) -> None:
        """Create `encoded`, where an id is an index into a sorted table and a time is a number."""
        session, type_name = self._session, "coalesce(type, '')"
        for table, value in (("users", "user"), ("items", "item"), ("types", type_name)):
            query = f"SELECT DISTINCT {value} AS id FROM kept ORDER BY 1"
            session.execute(f"CREATE TABLE {table} AS {query}")
        session.execute(f"""CREATE TABLE encoded AS
            SELECT n, users.rowid::INT AS user, items.rowid::INT AS item, types.rowid::INT AS type,
                parsed AS time {"".join(f", {name}" for name in self._optional_fields)}
            FROM (SELECT *, {rows.time_sql} AS parsed FROM kept) AS kept
            JOIN users ON users.id = kept.user JOIN items ON items.id = kept.item
            JOIN types ON types.id = {type_name}""")
        is_valid = f"(time = {UNTIMED} OR time BETWEEN {MIN_TIMESTAMP} AND {get_max_timestamp()})"
        query = f"SELECT n, time FROM encoded WHERE {is_valid} IS NOT TRUE ORDER BY n"
        if row := session.fetch_row(query):
            (text,) = session.fetch_row(f"SELECT time FROM kept WHERE n = {row[0]}")
            cause = describe_invalid_time(text, row[1])
            raise UserError(f"{rows.format_location(row[0])}: {cause}")
        session.execute("DROP VIEW kept; DROP TABLE cells")
        self._types: list[str] = session.fetch_column("FROM types")
        self._all_item_ids: list[str] = session.fetch_column("FROM items")
        self.item_ids = list(filter(None, self._all_item_ids))  # an order's refund has no item

    def _sort_and_deduplicate(self) -> None:
        """Create `events`. This is `classify_events` within the files; a test holds them equal."""
        indices: dict[str, int] = {}  # `View` and `view` are one type
        folded = [indices.setdefault(name.casefold(), i) for i, name in enumerate(self._types)]
        type_key = f"{folded}[type + 1]" if len(indices) < len(folded) else "type"
        keys = [type_key, f"if(time = {UNTIMED}, time - n, time)"]  # untimed repeats are real
        if "event_id" in self._optional_fields:
            keys = ["event_id", *(f"if(event_id IS NULL, {key}, NULL)" for key in keys)]
        if "order_id" in self._optional_fields:
            is_purchase = [self._mapping.get_role(n) is EventRole.PURCHASE for n in self._types]
            is_line = f"order_id NOT NULL AND ({is_purchase}::BOOLEAN[])[type + 1]"
            keys = ["order_id", *(f"if({is_line}, NULL, {key})" for key in keys)]
        self._session.execute(f"""CREATE TABLE events AS SELECT * EXCLUDE n FROM encoded
            QUALIFY row_number() OVER (PARTITION BY user, item, {", ".join(keys)} ORDER BY n) = 1
            ORDER BY user, time, n; DROP TABLE encoded""")
        query = "SELECT count(*) AS n FROM events GROUP BY user ORDER BY user"
        self._offsets = np.append(0, self._session.fetch_arrays(query)["n"].cumsum(dtype=np.int64))
        self.user_count, self.event_count = len(self._offsets) - 1, int(self._offsets[-1])

    def _fill_summary(self) -> None:
        session, summary, skipped = self._session, self.summary, self.summary.skipped
        skipped["duplicate"] = summary.row_count - skipped.total() - self.event_count
        incomplete_count = skipped["with no item"] + skipped["with no user"]
        if 0 < summary.row_count == incomplete_count and not self.logins:
            hint = "If other columns have them, give --user-column or --item-column."
            raise UserError(f"No row has both a user and an item. {hint}\n{summary}")
        counts = {"events": self.event_count, "users": self.user_count, "items": len(self.item_ids)}
        summary.facts += [(label, f"{count:,}") for label, count in counts.items()]
        query = f"SELECT count(*), min(time), max(time) FROM events WHERE time <> {UNTIMED}"
        timed_count, *span = session.fetch_row(query)
        if timed_count:
            summary.facts.append(("time span", " to ".join(map(format_timestamp, span))))
        self.untimed_count = self.event_count - timed_count
        if self.untimed_count:
            summary.notes.append(f"events with no time, kept in row order: {self.untimed_count:,}")
        query = "SELECT type, count(*) FROM events GROUP BY 1 ORDER BY 2 DESC, 1"
        self.type_counts = Counter({self._types[i]: count for i, count in session.execute(query)})
        for name, count in self.type_counts.most_common(MAX_LISTED_TYPES):
            role = self._mapping.get_role(name).name.lower()
            role = role if not name or self._mapping.is_known(name) else "unknown, read as a view"
            summary.facts.append(("type", f"{name or '(none)'}: {role}, {count:,}"))
        if (other_count := len(self.type_counts) - MAX_LISTED_TYPES) > 0:
            summary.facts.append(("type", f"and {other_count:,} rarer ones"))
        query = f"""SELECT type, coalesce(' ' || currency, ''), sum(value) AS total FROM events
            GROUP BY ALL HAVING total NOT NULL ORDER BY ALL LIMIT {MAX_LISTED_TYPES}"""
        totals = session.execute(query) if "value" in self._optional_fields else []
        for i, currency, total in totals:
            summary.facts.append(("value", f"{self._types[i] or '(none)'}: {total:,.2f}{currency}"))
        events = (event for chunk in self.iterate_chunks(EXAMPLE_COUNT) for event in chunk)
        for event in islice(events, EXAMPLE_COUNT):
            time = None if event.time in (None, UNTIMED) else format_timestamp(event.time or 0)
            fields = (event._asdict() | {"time": time}).items()
            summary.add_example({k: v for k, v in fields if v is not None and v is not False})
        for table in ("users", "items"):
            if padded := session.fetch_row(f"FROM {table} WHERE id LIKE ' %' OR id LIKE '% '"):
                summary.notes.append(f"spaces around {table} such as {padded[0]!r} are kept")

    def _check_result(self, options: FileOptions) -> Iterator[str]:
        """Ask about frequent unknown types, and about implausible results of unnamed columns."""
        if not options.accept_unread:
            yield from check_event_types(self.type_counts, self._mapping)
        if not self.columns or options.sql:
            return
        columns, problems = self.columns[0], {}
        has_other_ids = any(is_named(column.name, ID_NAME) for column in columns.list_unread())
        for role, count in (("user", self.user_count), ("item", len(self.item_ids))):
            query = f"FROM {role}s WHERE id SIMILAR TO '{ROUNDED_NUMBER}'"
            if rounded := self._session.fetch_row(query):
                problems[role] = f"has ids such as {rounded[0]}, which lost digits in a spreadsheet"
            elif count == self.event_count >= MIN_EVENTS_AS_EVIDENCE:
                if role == "user" or has_other_ids:
                    problems[role] = f"gives each of {count:,} {role}s a single event"
            elif count == 1 and has_other_ids and self.event_count >= MIN_EVENTS_AS_EVIDENCE:
                problems[role] = f"gives all {self.event_count:,} events one {role}"
        if {"order_id", "value"} <= columns.roles.keys() and self._session.fetch_row(f"""
            SELECT 1 FROM (SELECT min(value) AS low, max(value) AS high FROM events
                WHERE order_id NOT NULL GROUP BY user, order_id, type HAVING count(value) > 1)
            HAVING bool_and(low = high) AND count(DISTINCT low) >= {MIN_ORDERS_AS_EVIDENCE}"""):
            problems["value"] = "is the same on every line of an order, as an order's total is"
        for role, problem in problems.items():
            if options.get_column(role) is None and (column := columns.roles.get(role)):
                cause = f"{column.label} {problem}. Which column is the {role}?"
                yield QuestionFinder(columns).format_choices(cause, role, columns.list_unread())
