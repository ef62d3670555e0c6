"""SQL that parses columns of numbers and of times, as people and programs write them.

What one value leaves open, such as its unit or whether the day comes first, is decided by the
whole column.
"""

import re
from collections.abc import Callable, Sequence

from nextitem import times
from nextitem.duckdb_session import DuckDbSession
from nextitem.errors import UserError
from nextitem.importers.context import ReadContext
from nextitem.importers.layout import Layout
from nextitem.importers.options import AmbiguousInputError
from nextitem.times import DAY, MIN_TIMESTAMP, SECOND, get_max_timestamp

SERIAL_1970, SERIAL_1990 = 25_569, 32_874  # spreadsheets count days from 1900
NUMBER = "try_cast(time AS DECIMAL(38, 6))"
IS_ISO = r"(time SIMILAR TO '\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?)?')"
ROUNDED_NUMBER = r"\d([.,]\d{1,5})?E\+\d\d"  # Excel's 1.38195E+12
CURRENCY_SYMBOL = "[$£¥\u20a0-\u20c0]"
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
DATE_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+"
    r"(\d{1,4})(?:(?:[t ,:]+| at )(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([ap]m)?"
    r" ?(z|utc|gmt)? ?(?:([+-]\d\d):?(\d\d)?"
    r"(?: \(.*\)| [a-z]{3,5})?)?)?"  # JavaScript and Go name the zone after its offset
)
DATE_GROUPS = ["a", "b", "c", "hour", "minute", "second", "fraction", "meridiem", "utc"]
DATE_GROUPS += ["offset_hours", "offset_minutes"]
# Without separators, as in 20240131T120000Z, or with the year last, as `date` prints it.
DATE_REWRITES = [
    (r"^(\d{4})(\d\d)(\d\d)t?(\d\d):?(\d\d):?(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^(.*) (\d\d:\d\d:\d\d.*) (\d{4})$", r"\1 \3 \2"),
]


def build_number_sql(text: str, samples: Sequence[str], layout: Layout | None) -> str:
    """Return SQL for `text` as a DOUBLE: NULL if it is NULL, and NaN if it is no finite number.

    It may have a currency and thousands separators. `1,234` is a number only if other `samples`
    show which decimal mark the column has. So is `1.234` beside a currency symbol, or in a `layout`
    with semicolons, which spreadsheets write where the decimal mark is a comma.
    """
    marks = {match[1] for value in samples if (match := re.search(r"\d([.,])\d\d?(?!\d)", value))}
    digits = rf"regexp_replace({text}, '[\p{{Sc}}\s\pZ'']|^[A-Z]{{3}}|[A-Z]{{3}}$', '', 'g')"
    negative = r"^(?:\((.*)\)|(.*)-|[\x{2212}\x{2013}](.*))$"  # (2), 2- and typographic dashes
    digits = rf"regexp_replace({digits}, '{negative}', '-\1\2\3')"
    with_point, with_comma = r"(,\d{3})+\.\d+|(,\d{3}){2,}", r"(\.\d{3})+,\d+|,(\d\d?|\d{4,})"
    with_point += r"|,\d{3}" if marks == {"."} else ""
    with_comma += r"|,\d{3}|(\.\d{3})+" if marks == {","} else ""
    normalized = rf"""CASE
        WHEN regexp_full_match({digits}, '-?\d+({with_point})') THEN replace({digits}, ',', '')
        WHEN regexp_full_match({digits}, '-?\d+({with_comma})')
            THEN replace(replace({digits}, '.', ''), ',', '.')
        ELSE {digits} END"""
    number = f"try_cast({normalized} AS DOUBLE)"
    if marks != {","}:
        number = f"coalesce(try_cast({text} AS DOUBLE), {number})"
    has_symbol = re.search(CURRENCY_SYMBOL, "".join(samples))
    if not marks and (has_symbol or (layout and layout.separator == ";")):
        number = rf"if({digits} SIMILAR TO '-?[1-9]\d{{0,2}}\.\d{{3}}', NULL, {number})"
    return f"CASE WHEN isfinite({number}) THEN {number} WHEN {text} NOT NULL THEN 'NaN' END"


def is_timestamp(name: str, text: str) -> bool:
    """Whether a cell of the column `name` is a date, or a number that is a time since 1990."""
    if re.fullmatch(r"\d{1,19}(\.\d+)?", text):
        number, latest = float(text), get_max_timestamp()
        if SERIAL_1990 <= number <= SERIAL_1970 + latest / DAY:
            return bool(re.search("(?i)time|dat[eu]|day|when|_at$", name))
        if re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{6})?", text):
            return True
        earliest = (SERIAL_1990 - SERIAL_1970) * DAY
        return any(earliest <= number * unit <= latest for unit in (SECOND, 1000, 1, 0.001))
    text = " ".join(text[:100].lower().split())
    for pattern, replacement in DATE_REWRITES:
        text = re.sub(pattern, replacement, text)
    if not (match := re.match(DATE_PATTERN, text)):
        return False
    parts = match.group(1, 2, 3)
    has_year = any(len(part) == 4 and part.isdigit() for part in parts)
    is_version = re.fullmatch(r"[\d. ]+", text) and not has_year and "dat" not in name.lower()
    return not is_version and all(part.isdigit() or part[:3] in MONTHS for part in parts)


def describe_invalid_time(text: str, timestamp: int | None) -> str:
    if timestamp is None and re.fullmatch(ROUNDED_NUMBER, text):
        return f"{text!r} has lost digits in a spreadsheet. Export the column as text."
    if timestamp is None or timestamp < MIN_TIMESTAMP:
        return (
            f"{text[:80]!r} is not a time. Write epoch seconds or milliseconds, or a date such as "
            "2024-01-31 14:30:00, or name another column with --time-column."
        )
    return f"the time {text!r} is in the future. Correct or remove the row."


def infer_time_sql(
    context: ReadContext, relation: str, locate: Callable[[int], str], note_prefix: str
) -> str:
    """Return SQL for the text column `time` of `relation`: microseconds, or NULL if it is no time.

    `locate` maps the relation's column `n` to a row's location. Raises AmbiguousInputError if
    neither the column, an option nor the store says whether the day or the month comes first.
    """
    session, options = context.session, context.options
    # A failing cast is slow, so values with a time of day skip it.
    count, number_count, minimum, maximum, iso_count = session.fetch_row(f"""
        SELECT count(time), count(number), min(number), max(number),
            count(CASE WHEN number IS NULL AND {IS_ISO} THEN 1 END)
        FROM (SELECT time, if(contains(time, ':'), NULL, {NUMBER}) AS number FROM {relation})""")
    cases, descriptions = [], []
    if number_count:
        sql, description = _infer_numeric_format(session, relation, float(minimum), float(maximum))
        cases.append(f"WHEN {NUMBER} IS NOT NULL THEN {sql}")
        descriptions.append(description)
    if iso_count:
        cases.append(f"WHEN {IS_ISO} THEN epoch_us(try_cast(time AS TIMESTAMPTZ))")
        descriptions.append(f"ISO dates, {options.timezone} unless stated")
    if count > number_count + iso_count:
        text = r"trim(regexp_replace(lower(date_text), '[\s\pZ]+', ' ', 'g'))"
        for pattern, replacement in DATE_REWRITES:
            text = f"regexp_replace({text}, '{pattern}', '{replacement}')"
        session.execute(f"""CREATE OR REPLACE TABLE date_parts AS
            SELECT *, try_cast(a AS INT) AS x, try_cast(b AS INT) AS y FROM (
                SELECT *, unnest(regexp_extract({text}, '{DATE_PATTERN}$', {DATE_GROUPS}))
                FROM (SELECT time AS date_text, min(n) AS n FROM {relation}
                      WHERE {NUMBER} IS NULL AND NOT {IS_ISO} GROUP BY time))""")
        date_order = options.date_order or _infer_date_order(context, locate)
        context.properties.update({"date_order": date_order} if date_order else {})
        _create_parsed_dates(session, is_month_first=date_order == "mdy")
        cases.append("WHEN true THEN (SELECT parsed FROM parsed_dates WHERE date_text = time)")
        prefix = {"dmy": "day-first ", "mdy": "month-first "}.get(date_order or "", "")
        descriptions.append(f"{prefix}dates, {options.timezone} unless stated")
    context.summary.notes += [note_prefix + "; ".join(descriptions)] if descriptions else []
    return f"CASE {' '.join(cases)} END" if cases else "NULL::BIGINT"


def _infer_numeric_format(
    session: DuckDbSession, relation: str, minimum: float, maximum: float
) -> tuple[str, str]:
    if minimum >= SERIAL_1990 and maximum <= SERIAL_1970 + get_max_timestamp() / DAY:
        local_time = f"round(({NUMBER} - {SERIAL_1970}) * 86400)::BIGINT * {SECOND}"
        return f"epoch_us(make_timestamp({local_time})::TIMESTAMPTZ)", "spreadsheet day numbers"
    date_cases = " ".join(
        f"""WHEN {NUMBER} BETWEEN {start} AND {stop - 1} AND {NUMBER} % 1 = 0
            THEN epoch_us(try_strptime({NUMBER}::BIGINT::VARCHAR, '{date_format}')::TIMESTAMPTZ)"""
        for date_format, (start, stop) in times.NUMERIC_DATE_RANGES.items()
        if minimum < stop and maximum >= start
    )
    if date_cases:  # among counters or seconds that pass through these ranges, none is a date
        date_count, counter_count, other_count = session.fetch_row(f"""
            SELECT count(date), count_if(date IS NULL AND number < 1e8), count_if(date IS NULL)
            FROM (SELECT CASE {date_cases} END AS date, {NUMBER} AS number FROM {relation})
            WHERE number IS NOT NULL""")
        if date_count > counter_count and not other_count:
            return f"CASE {date_cases} END", "dates like 20240131"
        date_cases = date_cases if date_count > counter_count else ""
    threshold = times.MIN_MILLISECONDS_TIMESTAMP
    factor, unit = f"if({NUMBER} < {threshold}, {SECOND}, 1000)", "seconds and milliseconds"
    if maximum < threshold:
        factor, unit = str(SECOND), "seconds"
    for power, name in enumerate(("milliseconds", "microseconds", "nanoseconds")):
        if minimum >= threshold * 1000**power:
            factor, unit = ("1000", "1", "0.001")[power], name
    # 64-bit arithmetic is four times as fast as DECIMAL's.
    sql = rf"""CASE {date_cases} WHEN time SIMILAR TO '\d{{1,13}}' THEN
        try((time::BIGINT * {factor})::BIGINT) WHEN time NOT SIMILAR TO '{ROUNDED_NUMBER}'
        THEN try(({NUMBER} * {factor})::BIGINT) END"""
    return sql, f"epoch {unit}"


def _infer_date_order(context: ReadContext, locate: Callable[[int], str]) -> str | None:
    query = "SELECT date_text, n FROM date_parts WHERE length(a) < 3 AND {} ORDER BY n"
    day_first, month_first, ambiguous = (
        context.session.fetch_row(query.format(case))
        for case in ("x > 12 AND y <= 12", "x <= 12 AND y > 12", "x <> y AND x <= 12 AND y <= 12")
    )
    if day_first and month_first:
        raise UserError(
            f"The dates disagree: {day_first[0]!r} ({locate(day_first[1])}) has the day first, and "
            f"{month_first[0]!r} ({locate(month_first[1])}) the month. Write them all one way."
        )
    if day_first or month_first:
        return "dmy" if day_first else "mdy"
    date_order = context.store.get_properties().get("date_order") if ambiguous else None
    if ambiguous and not date_order:
        raise AmbiguousInputError(
            f"The dates are ambiguous: {ambiguous[0]!r} ({locate(ambiguous[1])}) could have the "
            "day or the month first. Give --date-order dmy or --date-order mdy."
        )
    return date_order


def _create_parsed_dates(session: DuckDbSession, *, is_month_first: bool) -> None:
    session.execute(f"""CREATE OR REPLACE TABLE parsed_dates AS
        SELECT date_text, epoch_us(try_cast(
            CASE length(ymd[1]) WHEN 4 THEN '' WHEN 2 THEN if(ymd[1] < '69', '20', '19') END
            || ymd[1] || '-' || coalesce(list_position({MONTHS}, ymd[2][:3])::VARCHAR, ymd[2])
            || '-' || ymd[3] || ' '
            || CASE WHEN meridiem = '' THEN coalesce(h, 0)
                WHEN h <= 12 THEN h % 12 + if(meridiem = 'pm', 12, 0) END
            || ':' || lpad(minute, 2, '0') || ':' || lpad(second, 2, '0') || '.' || fraction || '0'
            || CASE WHEN offset_hours <> '' THEN offset_hours || ':' || lpad(offset_minutes, 2, '0')
                WHEN utc <> '' THEN 'Z' ELSE '' END AS TIMESTAMPTZ)) AS parsed
        FROM (SELECT *, try_cast(hour AS INT) AS h, CASE
            WHEN length(a) = 4 AND x IS NOT NULL THEN [a, b, c]
            WHEN x IS NULL OR (y IS NOT NULL AND {is_month_first}) THEN [c, a, b]
            ELSE [c, b, a] END AS ymd FROM date_parts)""")
