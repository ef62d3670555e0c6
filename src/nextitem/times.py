"""Timestamp parsing, shared by HTTP and files.

Times are microseconds since 1970, which a double (and so Redis's Lua) holds exactly.
`importers/times.py` reads the same values in SQL, and a property test holds the two equal.
"""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
UNTIMED = -(2**53)  # the time of a row that has none: before every real one

MIN_TIMESTAMP = -25_567 * DAY  # 1900; anything before is a placeholder such as 0001-01-01
MAX_FUTURE_OFFSET = DAY  # how far a client's clock may be ahead of the server's
MIN_MILLISECONDS_TIMESTAMP = 10**11  # 1973 as milliseconds, the year 5138 as seconds
# Numbers that represent a date from 1970 to 2099, such as 20240131 or 20240131143005.
NUMERIC_DATE_RANGES = {
    "%Y%m%d": (19_700_101, 21_000_000),
    "%Y%m%d%H%M%S": (19_700_101 * 10**6, 21_000_000 * 10**6),
}

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = EPOCH.replace(tzinfo=None)
_MICROSECOND = timedelta(microseconds=1)
_NUMBER = re.compile(r"-?\d{9,}(\.\d+)?")  # shorter text, such as "2024", is no epoch time


def parse_timestamp(value: object) -> int:
    """Parse ISO 8601 (UTC if it has no zone), or seconds or milliseconds since 1970.

    Returns microseconds since 1970. Raises ValueError with a message for the sender.
    """
    try:
        if isinstance(value, str) and not _NUMBER.fullmatch(value):
            return _to_microseconds(datetime.fromisoformat(value))
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            return _parse_numeric_timestamp(float(value))
    except ValueError, OverflowError:
        pass
    raise ValueError("Give ISO 8601, or seconds or milliseconds since 1970")


def parse_event_timestamp(value: object) -> int:
    """Call `parse_timestamp`, and require a result from MIN_TIMESTAMP to `get_max_timestamp()`."""
    timestamp = parse_timestamp(value)
    if not MIN_TIMESTAMP <= timestamp <= get_max_timestamp():
        raise ValueError(
            "Give a time from 1900 to a day from now; check the clock, and that a number is "
            "seconds or milliseconds"
        )
    return timestamp


def get_max_timestamp() -> int:
    """The latest time that an event may have."""
    return time.time_ns() // 1000 + MAX_FUTURE_OFFSET


def _parse_numeric_timestamp(number: float) -> int:
    for date_format, (low, high) in NUMERIC_DATE_RANGES.items():
        if low <= number < high and number.is_integer():
            with suppress(ValueError):
                return _to_microseconds(datetime.strptime(str(int(number)), date_format))
    return round(number * (SECOND if abs(number) < MIN_MILLISECONDS_TIMESTAMP else 1000))


def _to_microseconds(value: datetime) -> int:
    return (value - (EPOCH if value.tzinfo else _NAIVE_EPOCH)) // _MICROSECOND
