"""Finds what an event table leaves open: a role with no column, or an unread column that matters.

A column is judged by its sample values as well as its name. No question prefers an answer.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from nextitem.duckdb_session import build_in_condition
from nextitem.importers import names
from nextitem.importers.columns import MAX_CATEGORICAL, Column, FlattenedTable, is_mostly
from nextitem.importers.event_columns import OPTION_ROLES, TIME_OF_DAY, EventColumns
from nextitem.importers.names import ID_NAME, ID_SUFFIX, OPEN_ORDER, is_named
from nextitem.importers.options import Choice, format_question
from nextitem.importers.values import CURRENCY_SYMBOL
from nextitem.model.data.roles import EventRole, EventTypeMapping

FREQUENT_TYPE_SHARE = 0.05
USE_SQL = ('--sql "SELECT ... FROM input"', "filter or convert the rows")
ACCEPT_UNREAD = ("--accept-unread", "import the rows as they are")

# Patterns for normalized column names. A "context" describes the user, the item or the pipeline.
PERSON = f".*({names.USERS}|shopper|person|household|profile|subscriber|guest"
PERSON += "|device|cookie|session)"
CONTEXT_TIME = (
    ".*(birth|dob|signup|regist|joined|since|release|launch|publish|ship|deliver|fulfil|expir"
    "|updated|modified|load|insert|ingest|synced|etl|export|(user|customer|item|product)created).*"
)
CONTEXT = (
    ".*(gender|sex|marital|mobile|desktop|weekend|holiday|member|loyal|logged|premium|subscri|gift"
    "|newsletter|marketing|(new|returning)(user|customer|visitor)|onsale|promo|discount|coupon|tax"
    "|verified|stock|page|position|slot|categor|store|site|version|variant|weekday|size"
    "|country|region|lang|locale).*"
)
NEGATION = ".*(cancel|refund|return(?!ing|able)|delet|void|fraud|revers|chargeback|remov|storn).*"
NEGATION += "(?<!policy)|(is)?(test|bot|spam|internal)(order|user|event)?|parent(item|line)id"
FLAG = "(is|has|was|did).*|.*(ed|flag|label|click|target|valid|success|purchase|bought)|y"
STATUS = ".*(status|result|outcome|reaction|sentiment|response|label|vote)(code|id)?|statut|estado"
TYPE = "(event|action|activity|behaviou?r|interaction|feedback)(type|name|action|code)?|kind|verb"
TYPE += "|(action|type|behaviou?r)(type)?id|typ|tipo|aktion"
STRENGTH = ".*(click|play|view|purchase|conversion|like)(s|count)|count|weight|relevance|strength"
RATING = "(?!av[eg]|mean|item|product).*(rating|score|stars?|grade|bewertung)|not[ae]"
MONEY = ".*(amount|total|price|revenue|sales|spen[dt]|paid|betrag|preis|prix)(cents|[a-z]{3})?"
QUANTITY = ".*(quantit[yeé]|qty|units|menge|anzahl|cantidad).*"
DISCOUNT = ".*(discount|rabatt|remise|descuento)(amount|value|percent|pct|rate)?"
SEQUENCE = "(?!.*(watch|dwell|play|read)).*(seq|step|order|position|rank|index|idx|offset|time).*"
ORDER_ID = ".*(order|invoice|receipt|basket|transaction|purchase|bestell)(id|no|nr|nu.{4})|idorder"
ORDER_FIELD = "(order|invoice|transaction|purchase|sale)e?d?(date|time|at|status)"
# Patterns for values.
BOOLEAN = rf"(?i)-?1([.,]0+)?|0([.,]0+)?|{names.TRUE_WORDS}|{names.FALSE_WORDS}"
SUCCESS = "completed?|delivered|shipped|success(ful)?|approved"
FAILURE = f"{names.REVERSED_ORDER}|fraud(ulent)?|declined|rejected|error|failure|abandoned|deleted"
FAILURE += "|bot|skip(ped)?|ignored|dismissed|storniert|retoure|annul[eé]+|cancelad[oa]"
OPPOSITES = "(?i)up|down|left|right|good|bad|pos(itive)?|neg(ative)?|sale|debit|credit|hit|miss"
TWO_IDS = r"\S*\d\S*?( |, ?|[;|])\S*\d"
PRINTED_OBJECT = r"\[?\{'|\('.*', |\[?(array|WrappedArray|ArraySeq|List|Row)\("


def check_event_types(counts: Counter[str], mapping: EventTypeMapping) -> Iterator[str]:
    unknown = {name: n for name, n in counts.most_common() if name and not mapping.is_known(name)}
    if unknown and sum(unknown.values()) >= FREQUENT_TYPE_SHARE * counts.total():
        shares = [f"{name[:60]!r} ({n / counts.total():.0%})" for name, n in unknown.items()]
        roles = ", ".join(role.name.lower() for role in EventRole)
        yield format_question(
            f"Frequent event types are unknown: {', '.join(shares[:10])}. What do they mean?",
            ("NEXTITEM_TYPES=TYPE=ROLE,...", f"set for every command. The roles: {roles}"),
            USE_SQL,
            ("--accept-unread", "read them as views"),
        )


class QuestionFinder:
    def __init__(self, columns: EventColumns) -> None:
        self._columns, self._schema = columns, columns.schema
        self._roles, self._options = columns.roles, columns.options
        self._types = {*columns.get_values("type"), *filter(None, [columns.default_type])}
        self._type_roles = set(map(columns.mapping.get_role, self._types))

    def find_questions(self) -> list[str]:
        """Return the questions that must be answered before the table is read."""
        columns, schema, options = self._columns, self._schema, self._options
        has_rows = any(schema.samples.values()) and not schema.table.is_exported
        # The user has decided about the columns that fit a role for which they gave an option.
        decided = [role for role in OPTION_ROLES if options.get_column(role)] + list(columns.ties)
        unread = [c for c in columns.list_unread() if has_rows and schema.get_values(c)]
        times = [c for c in unread if not is_named(c.name, ID_NAME) and columns.has_timestamps(c)]
        unread = [column for column in unread if not names.has_event_role(column.name, decided)]
        is_checked = not (options.accept_unread or options.sql)  # a query's author saw the columns
        questions = list(self._check_roles())
        has_other_time = is_checked and any(map(self._is_possible_time, times))
        if "time" in columns.ties or (has_other_time and not options.time_column):
            times += columns.ties.get("time", [])
            none = ("--time-column none", "keep the order of the rows")
            questions.append(self.format_choices("which column is the time?", "time", times, none))
        if has_rows and not (self._types or options.type_column or "type" in columns.ties):
            questions += self._check_order_type()
        if has_rows and not options.accept_unread:
            questions += self._check_values()
        for column in unread if is_checked else ():
            samples = schema.format_samples(column)
            for meaning, role in islice(self._classify_unread(column), 1):
                cause = f"{column.label} is unread, but may be {meaning}: {samples}."
                questions.append(self.format_choices(cause, role, [column], USE_SQL, ACCEPT_UNREAD))
        if questions and not options.accept_unread:
            types = Counter(columns.get_values("type"))
            questions += check_event_types(types, columns.mapping)
        return questions

    def format_choices(
        self, cause: str, role: str, candidates: Sequence[Column], *more: Choice
    ) -> str:
        """Return a question that offers `role`, if any, to its column and to `candidates`."""
        columns = {*candidates, *filter(None, [self._roles.get(role)])} if role else set()
        choices = self._schema.list_choices(role, sorted(columns, key=lambda column: column[1:]))
        return format_question(f"{self._schema.table.name}: {cause}", *choices, *more)

    def _check_roles(self) -> Iterator[str]:
        ties, unread = self._columns.ties, self._columns.list_unread()
        for role in OPTION_ROLES:
            is_filled = role in self._roles or (role == "user" and "visitor" in self._roles)
            if role in ties and role != "time":
                yield self.format_choices(
                    f"more than one column could be the {role}.", role, ties[role]
                )
            elif role in ("user", "item") and not is_filled:
                cause = f"no column has a standard name such as {role}_id. Which is the {role}?"
                yield self.format_choices(cause, role, unread, USE_SQL)

    def _check_order_type(self) -> Iterator[str]:
        evidence = [self._roles.get(role) for role in ("order_id", "quantity", "value")]
        evidence += [c for c in self._schema.leaves if is_named(c.name, ORDER_ID, ORDER_FIELD)]
        quantities = [c for c in self._schema.top_level if is_named(c.name, QUANTITY)]
        evidence += [column for column in quantities if not is_named(column.name, CONTEXT)]
        if labels := ", ".join(dict.fromkeys(column.label for column in evidence if column)):
            cause = f"the rows look like orders ({labels}), but have no type. What are they?"
            choices = [(f"--event-type {name}", f"{name}s") for name in ("purchase", "view")]
            yield self.format_choices(
                cause, "", [], *choices, ("--type-column NAME", "a column says")
            )

    def _check_values(self) -> Iterator[str]:
        """Ask about the columns that are read, but whose values may be misread."""
        get_values, problems = self._columns.get_values, {}
        known = f"(wc)?({OPEN_ORDER}|{names.REVERSED_ORDER}|{names.DRAFT_ORDER})"
        if unknown := sorted({text for text in get_values("status") if not is_named(text, known)}):
            problems["status"] = f"has order statuses that may not be sales, such as {unknown[:9]}"
        for role in ("value", "price") if "currency" not in self._roles else ():
            if len(set(re.findall(CURRENCY_SYMBOL, "".join(get_values(role))))) > 1:
                problems[role] = "mixes currencies, and there is no currency column"
        items = get_values("item")
        lengths = {len(re.split("[ ,;|]+", item)) for item in items}
        if len(lengths) > 1 and max(lengths) > 2 and is_mostly(TWO_IDS, items):
            problems["item"] = "seems to hold lists of items"
        if is_mostly(PRINTED_OBJECT, items):
            problems["item"] = "holds objects as Python or Scala prints them, and not as JSON"
        for role, problem in problems.items():
            cause = f"{self._roles[role].label} {problem}: "
            cause += f"{self._schema.format_samples(self._roles[role])}."
            yield self.format_choices(cause, "", [], USE_SQL, ACCEPT_UNREAD)

    def _is_possible_time(self, column: Column) -> bool:
        if "time" not in self._roles:
            return True
        if self._columns.export.name or not self._columns.is_about_event(column):
            return False
        if is_named(column.name, "(event)?(date|day|dt|ds)") and not self._has_time_of_day(column):
            return not self._has_time_of_day(self._roles["time"])  # else it is that time's date
        # A time that is the same in every row, beside one that varies, may be the load time.
        counts = [len(set(self._schema.get_values(c))) for c in (self._roles["time"], column)]
        is_constant = counts[0] == 1 < counts[1] and self._has_time_of_day(column)
        return is_constant or not is_named(column.name, CONTEXT_TIME)

    def _has_time_of_day(self, column: Column | None) -> bool:
        """A short number, such as a count of seconds watched, has none."""
        pattern = r"(?!.*\b00:00:00).*:|\d{9}|\d{5}[.,]\d"
        return is_mostly(pattern, self._schema.get_values(column))

    def _classify_unread(self, column: Column) -> Iterator[tuple[str, str]]:
        """Yield what an unread column may be, and the role that an option can give it, or ""."""
        columns, options, roles = self._columns, self._options, self._roles
        values = set(self._schema.get_values(column))
        is_called = partial(is_named, column.name.rpartition(".")[2])
        is_local, is_unknown_file = columns.is_about_event(column), not columns.export.name

        def match_all(pattern: str) -> bool:
            return all(re.fullmatch(pattern, value.strip()) for value in values)

        # An export's own columns about refunds add nothing to its order status.
        is_redundant = columns.export.event_type and is_called(".*(refund|cancel).*")
        is_set = not match_all(f"(?i)[0.,]+|{names.FALSE_WORDS}")
        if is_local and is_set and is_called(NEGATION) and not is_redundant:
            yield "a mark on rows that should not count", ""
        if is_unknown_file and not options.user_column and self._is_possible_user(column):
            yield "the user", "user"
        if is_unknown_file and EventRole.PURCHASE in self._type_roles:
            is_number = match_all(r"\W*\d[\d.,\s]*\W*")
            amount = ["amount"] if "price" in roles else []
            if is_called(ORDER_ID) and "order_id" not in roles:
                yield "the order's id, which joins its lines", ""
            if is_number and "quantity" not in roles and is_called(QUANTITY, *amount):
                yield "the quantity", ""
            is_computed = "price" in roles and not roles.keys() & {"value", "discount"}
            if is_computed and is_number and is_set and is_called(DISCOUNT):
                yield "a discount on the price", ""
            has_money = options.value_column or "value" in roles or "price" in roles
            if is_number and is_called(MONEY) and not has_money:
                yield "a purchase's value", "" if is_called(".*(pri|preis|cents).*") else "value"
        if not (is_local and is_unknown_file):
            return
        if (
            len(values) <= MAX_CATEGORICAL
            and not options.type_column
            and self._is_possible_type(column)
        ):
            yield "the event type", "type"
        is_pair = len(values) == 2 and (match_all(BOOLEAN) or match_all(OPPOSITES))
        is_flag = match_all(BOOLEAN) and (len(values) > 1 or is_called(FLAG) or match_all(r"\D\D+"))
        is_ticked = match_all("[xX✓]") and is_called(FLAG)  # the other cells are empty
        if (is_pair or is_flag or is_ticked) and not is_called(CONTEXT, ID_NAME, NEGATION):
            yield "a flag that says whether a row counts", ""
        if len(values) <= MAX_CATEGORICAL and not all(
            is_named(v, OPEN_ORDER, "ok|200") for v in values
        ):
            is_status = is_called(STATUS) or any(is_named(value, SUCCESS) for value in values)
            if any(is_named(v, FAILURE) for v in values) or (is_status and not is_called(CONTEXT)):
                yield "a status", ""
        if is_called(STRENGTH) and any(re.fullmatch(r"0[.,]?0*|-\d.*", value) for value in values):
            yield "a strength, so that rows at or below 0 are not interest", ""
        if not (options.rating_column or "rating" in roles) and match_all(r"-?(\d|10)([.,]\d+)?"):
            is_rated = is_called(".*value") and any(is_named(t, "rating") for t in self._types)
            if is_called(RATING) or is_rated or (is_called(r"\d+") and len(values) > 1):
                yield "a rating", "rating"
        is_local_time = is_mostly(r".*:\d\d(?!.*(Z|UTC|GMT|[+-]\d))", columns.get_values("time"))
        if is_called("(time)?zone|tz|utcoffset") and is_local_time and options.timezone == "UTC":
            yield "the times' zone, which --timezone gives", ""
        if options.time_column != "none" and self._is_possible_sequence(column):
            yield "the order of a user's events", "" if "time" in roles else "time"

    def _is_possible_user(self, column: Column) -> bool:
        """A second id of a person competes with the user. Weaker ones matter if they fill gaps."""
        if not self._roles.keys() & {"user", "visitor"}:
            return False
        is_weak = is_named(column.name, ".*(device|cookie|session).*")
        if is_named(column.name, f"{PERSON}(unique)?{ID_SUFFIX}") and not is_weak:
            return True
        has_emails = is_mostly(r"\S+@\S+\.", self._schema.get_values(column))
        if not (has_emails or is_named(column.name, f"{PERSON}({ID_SUFFIX}|name|token)?")):
            return False
        query = "SELECT count(other) > 0 FROM candidate WHERE coalesce(user, visitor) IS NULL"
        return self._test_rows(query, column)[0]

    def _is_possible_type(self, column: Column) -> bool:
        mapping, values = self._columns.mapping, set(self._schema.get_values(column))
        known = list(filter(mapping.is_known, values))
        new_roles = set(map(mapping.get_role, known)) - (self._type_roles or {EventRole.VIEW})
        if new_roles and 2 * len(known) >= len(values):
            return not (self._types and is_named(column.name, CONTEXT))
        return is_named(column.name, TYPE) and not self._types and len(known) < len(values)

    def _is_possible_sequence(self, column: Column) -> bool:
        """Whether a column is a time of day, or numbers a user's events unlike the rows do."""
        values = self._schema.get_values(column)
        if "user" not in self._roles or self._has_time_of_day(self._roles.get("time")):
            return False
        parts = "(event|order)?hour(ofday)?" if "time" in self._roles else "year|month|day|hour"
        if is_mostly(TIME_OF_DAY, values) or is_named(column.name, parts):
            return True
        if not all(re.fullmatch(r"\d+(\.\d+)?", value) for value in values):
            return False
        users = build_in_condition("user", set(self._columns.get_values("user")[:200]))
        query = f"""SELECT bool_or(numbers <> list_sort(numbers)), bool_and(list_min(numbers) <= 1
                AND list_unique(numbers) = len(numbers) AND list_max(numbers) <= len(numbers))
            FROM (SELECT list(try_cast(other AS DOUBLE) ORDER BY row_index, element_index) numbers
                FROM candidate WHERE {users} GROUP BY user, time)"""
        is_unsorted, is_counter = self._test_rows(query, column)
        is_counter &= not is_named(column.name, ".+id")
        return is_unsorted and (is_counter or is_named(column.name, SEQUENCE))

    def _test_rows(self, query: str, other: Column) -> list[bool]:
        """Run `query` on `candidate`, which has the columns user, visitor, time and other."""
        columns = {role: self._roles.get(role) for role in ("user", "visitor", "time")}
        columns["other"] = other
        flattened = FlattenedTable(self._schema, filter(None, columns.values()))
        cells = [
            f"{flattened.build_text_sql(c) if c else 'NULL'} AS {n}" for n, c in columns.items()
        ]
        query = f"""WITH candidate AS (SELECT row_index, element_index, {", ".join(cells)}
            FROM {flattened.source}) {query}"""
        return list(map(bool, self._schema.session.fetch_row(query)))
