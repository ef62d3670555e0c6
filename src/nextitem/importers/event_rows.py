"""Loads event tables into the SQL table `cells`, and rewrites it in stages.

Each stage applies what only the whole log can decide: order lines, times, logins and ratings.
"""

from collections.abc import Sequence

from nextitem.duckdb_session import MEMORY_LIMIT, build_in_condition
from nextitem.errors import UserError
from nextitem.importers import segment
from nextitem.importers.columns import Schema
from nextitem.importers.context import ReadContext
from nextitem.importers.event_columns import FIELDS, OPTION_ROLES, CellQuery, EventColumns
from nextitem.importers.names import ITEM_NOUN, is_named
from nextitem.importers.options import AmbiguousInputError
from nextitem.importers.questions import QuestionFinder
from nextitem.importers.tables import Table
from nextitem.importers.values import infer_time_sql
from nextitem.limits import MAX_ID_LENGTH
from nextitem.model.data.roles import EventRole
from nextitem.times import UNTIMED

ID_FIELDS = ("user", "item", "type", "event_id", "recommendation_id", "order_id")
ORDER_FIELDS = {"value", "line_value", "order_id", "quantity", "currency", "is_reversed"}
ADDED_LINE = "added to an earlier line of their order"
LOGIN_COLUMNS = {"visitor": "VARCHAR", "user": "VARCHAR"}
DISLIKE_COLUMNS = {"user": "VARCHAR", "item": "VARCHAR", "parsed": "BIGINT"}
MAX_TYPES = 10_000
SHORT_LOG_ROWS = 3_000_000  # a longer log is read 15% slower under SHORT_LOG_MEMORY_LIMIT
SHORT_LOG_MEMORY_LIMIT = "256MB"
RATING_TYPE = f"{ITEM_NOUN}?(rat(e|ed|ings?)|review(ed|s)?){ITEM_NOUN}?"
RATING_SCALES = (1, 5, 10, 20, 100)
DISLIKE_SHARE_OF_SCALE = 2 / 5
MIN_RATINGS_AS_EVIDENCE = 50


class EventRows:
    """`cells` has `fields`, `skip_reason`, and `n`, which numbers its rows in file order.

    The view `kept` has the rows that are events, and `time_sql` gives their times.
    """

    def __init__(self, context: ReadContext, tables: Sequence[Table]) -> None:
        self._context, self._session, self._tables = context, context.session, tables
        self._summary = context.summary
        self.columns: dict[int, EventColumns] = {}  # by table. A Segment archive has none
        self.logins: list[tuple[str, str, int]] = []
        self._load_cells(self._build_queries())
        # Rows from `nextitem export` and from Segment messages are finished events.
        raw_tables = [index for index in self.columns if not tables[index].is_exported]
        self._is_raw = f"list_contains({raw_tables}::INT[], table_index)"
        self._skip_placeholder_ids()
        if "order_id" in self.fields:
            self._apply_order_rules()
        self._parse_times()
        if "visitor" in self.fields:
            self._merge_visitors()
        self._validate_cells()
        if "rating" in self.fields:
            self._apply_ratings()
        query = "SELECT skip_reason, count(*) FROM cells WHERE skip_reason IS DISTINCT FROM 'blank'"
        for reason, count in self._session.execute(f"{query} GROUP BY 1 ORDER BY 1"):
            self._summary.row_count += count
            self._summary.skipped.update({reason: count} if reason else {})

    def format_location(self, n: int) -> str:
        row = self._session.fetch_row(f"SELECT table_index, row_index FROM cells WHERE n = {n}")
        return self._tables[int(row[0])].format_location(self._session, row[1])

    def _build_queries(self) -> list[CellQuery]:
        schemas, questions = [Schema(self._context, table) for table in self._tables], []
        has_column_option = any(map(self._context.options.get_column, OPTION_ROLES))
        for index, schema in enumerate(schemas):
            if not has_column_option and (used := segment.find_message_columns(schema)):
                schema.add_to_summary("Segment messages", used)
                continue
            columns = self.columns[index] = EventColumns(schema)
            used = {"user": []} | {role: [column] for role, column in columns.roles.items()}
            schema.add_to_summary(columns.export.name, used)
            questions += QuestionFinder(columns).find_questions()
        if questions:
            raise AmbiguousInputError(*questions)
        return [
            self.columns[i].build_query() if i in self.columns else segment.convert_archive(schema)
            for i, schema in enumerate(schemas)
        ]

    def _load_cells(self, queries: Sequence[CellQuery]) -> None:
        session, row_count = self._session, 0
        names = {"user", "item", "type", "time"}.union(*(query.fields for query in queries))
        names |= {*ORDER_FIELDS, "line_group", "event_id"} if names & ORDER_FIELDS else set()
        self.fields = [name for name in FIELDS if name in names]  # a NULL text costs 16 bytes too
        columns = ", ".join(f"{name} {FIELDS[name]}" for name in self.fields)
        session.execute(f"""SET memory_limit = '{SHORT_LOG_MEMORY_LIMIT}'; CREATE TABLE cells
            (n BIGINT, table_index INT, row_index BIGINT, skip_reason VARCHAR, {columns});
            CREATE VIEW kept AS FROM cells WHERE skip_reason IS NULL""")
        for index, (table, query) in enumerate(zip(self._tables, queries, strict=True)):
            cells = ", ".join(query.fields.get(name, "NULL") for name in self.fields)
            row_count += session.execute(f"""INSERT INTO cells
                SELECT {row_count} + row_number() OVER (), {index}, row_index,
                    {query.skip_reason}, {cells} FROM {query.source}""")[0][0]
            table.check_rows(session, "cells")
        if row_count > SHORT_LOG_ROWS:
            session.execute(f"SET memory_limit = '{MEMORY_LIMIT}'")
        query_text = f"SELECT DISTINCT type FROM cells WHERE type NOT NULL LIMIT {MAX_TYPES + 1}"
        self._types: list[str] = session.fetch_column(query_text)
        if len(self._types) > MAX_TYPES:
            raise UserError(f"The type column has more than the limit of {MAX_TYPES:,} values.")

    def _rewrite_cells(self, joins: str = "", added: str = "", **replacements: str) -> None:
        """Replace columns by expressions. Unlike an UPDATE, a new table can spill to disk."""
        cells = ", ".join(f"{sql} AS {name}" for name, sql in replacements.items())
        self._session.execute(f"""
            CREATE TABLE rewritten AS SELECT cells.* REPLACE ({cells}) {added} FROM cells {joins};
            DROP VIEW kept; DROP TABLE cells; ALTER TABLE rewritten RENAME TO cells;
            CREATE VIEW kept AS FROM cells WHERE skip_reason IS NULL""")

    def _build_role_condition(self, *roles: EventRole) -> str:
        names = (t for t in (*self._types, "refund") if self._context.mapping.get_role(t) in roles)
        return f"coalesce({build_in_condition('type', names)}, false)"

    def _skip_placeholder_ids(self) -> None:
        """These are often real ids, so they mean "none" only if they far outnumber all others."""
        for role in ("user", "item"):
            counts = f"SELECT {role}, count(*) AS total FROM kept WHERE {self._is_raw} AND {role}"
            query = f"{counts} IN ('0', '-1', 'NA', 'null') GROUP BY 1 HAVING total >= 100"
            for text, count in self._session.execute(query):
                others = self._session.fetch_row(f"{counts} <> '{text}' GROUP BY 1 ORDER BY 2 DESC")
                if others and count >= 10 * others[1]:
                    self._summary.notes.append(f"{text} is so frequent that it means no {role}")
                    reason = f"if({role} = '{text}', 'with no {role}', skip_reason)"
                    self._rewrite_cells(skip_reason=reason)

    def _apply_order_rules(self) -> None:
        """Add up the lines of one order and item. Returns and cancellations become refunds."""
        is_refund = self._build_role_condition(EventRole.REFUND)
        is_purchase = f"({self._is_raw} AND {self._build_role_condition(EventRole.PURCHASE)})"
        has_money = self._build_role_condition(EventRole.PURCHASE, EventRole.REFUND)
        has_order = f"(NOT {self._is_raw} OR {has_money})"
        is_order_refund = f"skip_reason = 'with no item' AND {is_refund} AND order_id NOT NULL"
        self._rewrite_cells(
            skip_reason=f"""CASE WHEN {is_order_refund} THEN NULL
                WHEN skip_reason NOT NULL THEN skip_reason
                WHEN {is_purchase} AND quantity = 0 THEN 'with a quantity of zero'
                WHEN quantity < 0 AND NOT {has_money} AND NOT
                    {self._build_role_condition(EventRole.UNDO)} THEN 'with a negative quantity'
                WHEN is_reversed AND (order_id IS NULL OR quantity < 0)
                    THEN 'of cancelled or refunded orders' END""",
            item=f"if({is_order_refund}, '', item)",
            value=f"coalesce(value, if({has_money}, line_value, NULL))",
            is_reversed=f"coalesce(is_reversed AND {is_purchase}, false)",
            order_id=f"if({has_order}, order_id, NULL)",
            quantity=f"if({has_order}, quantity, NULL)",
            currency=f"if({has_order} OR value NOT NULL, currency, NULL)",
        )
        is_return = f"({is_purchase} AND coalesce(quantity < 0 OR value < 0, false))"
        user = "coalesce(user, visitor)" if "visitor" in self.fields else "user"
        lines = f"""LEFT JOIN (
            SELECT n, n > min(n) OVER line AS is_added, round(sum(value) OVER line, 6) AS total,
                round(sum(coalesce(quantity, 1)) OVER line, 6) AS total_quantity
            FROM kept WHERE {is_purchase} AND order_id NOT NULL
            WINDOW line AS (PARTITION BY table_index, line_group, {user}, order_id, item, currency,
                is_reversed, {is_return})
            QUALIFY count(*) OVER line > 1) USING (n)"""
        # This `event_id` identifies the refund in every later export. A return has an order id of
        # its own, which no purchase has.
        refund_id = f"coalesce(right('refund:' || order_id, {MAX_ID_LENGTH}), event_id)"
        value = "coalesce(total, value)"
        self._rewrite_cells(
            lines,
            skip_reason=f"if(is_added, '{ADDED_LINE}', skip_reason)",
            type=f"if(is_reversed OR {is_return}, 'refund', type)",
            event_id=f"if(is_reversed OR {is_return}, {refund_id}, event_id)",
            order_id=f"if({is_return}, NULL, order_id)",
            value=f"if({is_return} OR ({self._is_raw} AND {is_refund}), abs({value}), {value})",
            quantity="nullif(abs(coalesce(total_quantity, quantity)), 0)",
        )

    def _parse_times(self) -> None:
        is_login = "user <> visitor AND skip_reason = 'with no item'"
        rows = f"(FROM cells WHERE skip_reason IS NULL OR {is_login})"
        rows = rows if "visitor" in self.fields else "kept"
        sql = infer_time_sql(self._context, rows, self.format_location, "times are ")
        default = f"coalesce(parsed_time, {UNTIMED})" if "parsed_time" in self.fields else UNTIMED
        self.time_sql = f"if(time IS NULL, {default}, {sql})"
        self._position_sql = f"({self.time_sql})::HUGEINT * {2**40} + n"  # by time, then by row

    def _merge_visitors(self) -> None:
        """A visitor's event goes to the user that it next logs in as, or else last logged in as.

        A client can name any id as a visitor's, so an id that has events as a user is not merged.
        """
        session = self._session
        session.execute(f"""CREATE TABLE logins AS
            SELECT visitor, user AS login_user, {self._position_sql} AS position FROM cells
            WHERE user <> visitor AND visitor NOT IN (SELECT user FROM kept WHERE user NOT NULL)""")
        self.logins = session.execute(f"""SELECT visitor, login_user, max(position) // {2**40}
            FROM logins GROUP BY ALL ORDER BY min(position)""")
        if not all(table.is_exported for table in self._tables):
            visitors = session.fetch_column("SELECT DISTINCT visitor FROM kept WHERE user IS NULL")
            stored = session.load_rows(self._context.store.find_logins(visitors), LOGIN_COLUMNS)
            session.execute(f"INSERT INTO logins SELECT *, -1e36 FROM {stored}")
        targets = f"""LEFT JOIN (SELECT n, login_user
            FROM (SELECT n, visitor, {self._position_sql} AS position FROM kept WHERE user IS NULL)
            ASOF JOIN (FROM logins UNION ALL SELECT visitor, arg_max(login_user, position), {2**120}
                FROM logins GROUP BY 1) AS login(login_visitor, login_user, login_position)
            ON visitor = login_visitor AND position <= login_position) USING (n)"""
        is_anonymous = ", coalesce(user, login_user) IS NULL AS anonymous"
        self._rewrite_cells(targets, is_anonymous, user="coalesce(user, login_user, visitor)")
        self.fields.append("anonymous")

    def _validate_cells(self) -> None:
        too_long = f"is longer than {MAX_ID_LENGTH} characters"
        checks = [(name, f"length({name}) > {MAX_ID_LENGTH}", too_long) for name in ID_FIELDS]
        not_number = "is not clearly a number, as 1234.5 is. Correct it, or convert it with --sql"
        checks += [(n, f"NOT isfinite({n})", not_number) for n in ("rating", "quantity", "value")]
        checks.append(
            ("currency", "currency NOT SIMILAR TO '[A-Z]{3}'", "is not a code such as USD")
        )
        for name, is_invalid, problem in (check for check in checks if check[0] in self.fields):
            if row := self._session.fetch_row(f"SELECT n FROM kept WHERE {is_invalid} ORDER BY n"):
                label = "value or price" if name == "value" else name
                raise UserError(f"{self.format_location(row[0])}: the {label} {problem}.")

    def _apply_ratings(self) -> None:
        """A low rating is a dislike. A higher one after it is a like, which lifts the dislike."""
        session = self._session
        if types := [name for name in self._types if is_named(name, RATING_TYPE)]:
            self._rewrite_cells(rating=f"if({build_in_condition('type', types)}, rating, NULL)")
        query = "SELECT rating, count(*) FROM kept WHERE rating NOT NULL GROUP BY 1"
        if not (counts := dict(session.execute(query))) or not (top := self._find_scale(counts)):
            return
        bottom = -top if min(counts) < (-1 if top >= 3 else 0) else 0  # -1 of 10 is "not rated"
        threshold = bottom + (top - bottom) * DISLIKE_SHARE_OF_SCALE
        low_count = sum(count for rating, count in counts.items() if bottom <= rating <= threshold)
        is_low = f"rating BETWEEN {bottom} AND {threshold}"
        if top > 1 and not bottom and (zeros := counts.get(0, 0)) > max(1, low_count - zeros):
            self._summary.notes.append("0 is the most frequent low rating, so it means no rating")
            is_low, low_count = f"{is_low} AND rating <> 0", low_count - zeros
        note = f"ratings at or below {threshold:g} of {top} are dislikes: {low_count:,}"
        self._summary.notes.append(note)
        self._context.properties["rating_scale"] = str(top)
        users = session.fetch_column(f"SELECT DISTINCT user FROM kept WHERE rating > {threshold}")
        stored = session.load_rows(self._context.store.find_dislikes(users), DISLIKE_COLUMNS)
        # A stored dislike that the files have too is ordered among their rows, as the first time.
        likes = f"""LEFT JOIN (WITH ratings AS (
                SELECT n, user, item, rating, {self.time_sql} AS parsed,
                    {self._position_sql} AS position FROM kept WHERE rating NOT NULL),
            dislikes AS (SELECT user, item, position FROM ratings WHERE {is_low} UNION ALL
                SELECT user, item, parsed::HUGEINT * {2**40} FROM (
                    FROM {stored} EXCEPT SELECT user, item, parsed FROM ratings WHERE {is_low}))
            SELECT n, true AS is_like FROM ratings SEMI JOIN dislikes
                ON ratings.user = dislikes.user AND ratings.item = dislikes.item
                AND dislikes.position < ratings.position WHERE rating > {threshold}) USING (n)"""
        has_money = self._build_role_condition(EventRole.PURCHASE, EventRole.REFUND)
        high_type = f"if(is_like AND NOT {has_money}, 'like', type)"
        self._rewrite_cells(likes, type=f"if({is_low}, 'dislike', {high_type})")

    def _find_scale(self, counts: dict[float, int]) -> int | None:
        """Return the highest possible rating, or None if all are 1, as in implicit feedback."""
        lowest, highest, total = min(counts), max(counts), sum(counts.values())
        magnitude, is_many = max(highest, -lowest), total >= MIN_RATINGS_AS_EVIDENCE
        explicit, store = self._context.options.rating_scale, self._context.store
        if top := explicit or int(store.get_properties().get("rating_scale", 0)):
            doubt = magnitude > top and not explicit and f"earlier imports had a scale of {top}"
        elif lowest == highest == 1 and is_many:
            return None
        else:
            top = next((scale for scale in RATING_SCALES if magnitude <= scale), 0)
            doubt = (not top or 0 < lowest <= highest <= 2) and "that shows no usual scale"
            low_count = sum(count for rating, count in counts.items() if 0 < rating <= top * 0.4)
            if top > 5 and is_many and 2 * low_count > total:
                doubt = f"on a scale of {top} most would be dislikes"
        if doubt:
            raise AmbiguousInputError(
                f"The ratings run from {lowest:g} to {highest:g}, but {doubt}. Give the highest "
                "possible rating as --rating-scale, or give --rating-column none."
            )
        return top
