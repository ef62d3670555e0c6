"""Live popularity: exponentially decayed counts of each item's users.

For each half-life, an item's row holds log2 of the sum of 2 ** (time / half-life) over its first
interactions. Rows are added with `np.logaddexp2` in any order, so late events, imports and replicas
give the same result.
"""

import numpy as np
from numpy.typing import NDArray

from nextitem.times import DAY, HOUR, SECOND, UNTIMED, Times

DecayedCounts = NDArray[np.float64]  # [items, len(HALF_LIVES)]

# With a half-life of one second the sum approximates the time of the latest event, and with minus
# one second that of the earliest. Redis and bundles store the columns in this order.
HALF_LIVES = np.array([SECOND, 3 * HOUR, DAY, 4 * DAY, 24 * DAY, np.inf, HOUR / 2, -SECOND])
LATEST_COLUMN, _DAILY_COLUMN, ALL_TIME_COLUMN, EARLIEST_COLUMN = 0, 2, 5, 7
COUNT_COLUMNS = [5, 4, 3, 2, 1, 6]  # the columns that are counts, from the slowest decay

LOG_ZERO = -1e18  # log2 of zero; finite, so that differences are never NaN
_WATERMARK_MIN_EVENTS = 64  # more first interactions than one user can add before the rate limit


def create_decayed_counts(item_count: int) -> DecayedCounts:
    """Rows for items that have no users."""
    return np.full((item_count, len(HALF_LIVES)), LOG_ZERO)


def compute_decayed_counts(
    items: NDArray[np.integer], times: Times, item_count: int
) -> DecayedCounts:
    """Return the rows [item_count, len(HALF_LIVES)] for some first interactions.

    Args:
        items: [events], indices below `item_count`.
        times: [events]. An UNTIMED event adds only to the all-time column.
        item_count: The number of rows.
    """
    counts = create_decayed_counts(item_count)
    user_counts = np.bincount(items, minlength=item_count)
    counts[user_counts > 0, ALL_TIME_COLUMN] = np.log2(user_counts[user_counts > 0])
    is_timed = times != UNTIMED
    items, times = items[is_timed], times[is_timed]
    for column, half_life in enumerate(HALF_LIVES):
        if column != ALL_TIME_COLUMN:
            exponents, maxima = times / half_life, np.full(item_count, LOG_ZERO)
            np.maximum.at(maxima, items, exponents)
            terms = np.exp2((exponents - maxima[items]).clip(min=-60))
            counts[:, column] = maxima + np.log2(np.bincount(items, terms, item_count).clip(min=1))
    return counts


def compute_watermark(counts: DecayedCounts) -> int:
    """Return the time of the newest event, ignoring a few outliers that are far ahead of the rest.

    Counts decay by this time and not by the wall clock. So old imported data trends as it did then,
    and a few clicks after an idle month do not age every count by a month.
    """
    is_timed = counts[:, LATEST_COLUMN] > LOG_ZERO / 2
    # Any client can invent item ids that have one user.
    has_several_users = is_timed & (counts[:, ALL_TIME_COLUMN] > 0.5)
    items = np.flatnonzero(has_several_users if has_several_users.any() else is_timed)
    if not len(items):
        return UNTIMED
    if len(items) > (max_items := 2 * _WATERMARK_MIN_EVENTS):
        items = items[counts[items, LATEST_COLUMN].argpartition(-max_items)[-max_items:]]
    items = items[(-counts[items, LATEST_COLUMN]).argsort()]
    times = counts[items, LATEST_COLUMN] * SECOND
    # The times that span the latest _WATERMARK_MIN_EVENTS users, and twice as many.
    user_totals = np.exp2(counts[items, _DAILY_COLUMN] - times / DAY).cumsum()
    thresholds = np.minimum(
        [_WATERMARK_MIN_EVENTS, max_items], user_totals[-1] * np.array([0.45, 0.9])
    )
    newer_time, older_time = times[user_totals.searchsorted(thresholds)]
    return int(times[times <= newer_time + max(3 * (newer_time - older_time), DAY)][0])


def estimate_first_event_times(counts: DecayedCounts) -> Times:
    """[items]: the time of each item's first event, or UNTIMED if it is unknown."""
    earliest = -counts[:, EARLIEST_COLUMN] * SECOND
    # The first event cannot be later than the typical one. If it appears far later, most events are
    # untimed and so missing from that column, and the typical time is used.
    slowest = COUNT_COLUMNS[1]
    typical = (counts[:, slowest] - counts[:, ALL_TIME_COLUMN].clip(min=0)) * HALF_LIVES[slowest]
    first = np.where(typical < earliest - HALF_LIVES[slowest], typical, earliest)
    times: Times = first.clip(min=UNTIMED).astype(np.int64)
    return times
