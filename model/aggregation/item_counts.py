"""The stored form of an item's decayed counts, which supports subtraction as well as addition.

A count is a sum in log space, so subtracting its dominant term leaves only rounding error. Two
extra fields let the counts from before such an event be restored or estimated.
"""

import numpy as np
from numpy.typing import NDArray

from nextitem.model.aggregation.decayed_counts import (
    ALL_TIME_COLUMN,
    COUNT_COLUMNS,
    EARLIEST_COLUMN,
    HALF_LIVES,
    LATEST_COLUMN,
    LOG_ZERO,
    DecayedCounts,
)
from nextitem.times import DAY, HOUR, SECOND

ITEM_COUNTS_DTYPE = np.dtype(
    [
        ("counts", "<f8", len(HALF_LIVES)),
        ("previous_latest", "<f8"),  # LATEST_COLUMN before its last increase of over 10 seconds
        # The counts before the item's last gap of over a day. A worker needs them until its
        # watermark has crossed the gap.
        ("before_gap", "<f8", len(HALF_LIVES)),
    ]
)
ItemCounts = NDArray[np.void]  # [items] of ITEM_COUNTS_DTYPE

_MIN_USERS_AFTER_GAP = 8  # with fewer, a shorter gap does not replace a longer one
_RELATIVE_PRECISION = 2e-13


def create_item_counts(item_count: int) -> ItemCounts:
    """Rows for items that have no users."""
    return np.full(item_count * ITEM_COUNTS_DTYPE.itemsize // 8, LOG_ZERO).view(ITEM_COUNTS_DTYPE)


def add_counts(rows: ItemCounts, added: DecayedCounts) -> None:
    """Add `added` [items, len(HALF_LIVES)] to `rows` [items], in place."""
    counts, before_gap = rows["counts"], rows["before_gap"]
    latest = counts[:, LATEST_COLUMN]
    gap_seconds = -added[:, EARLIEST_COLUMN] - latest
    has_gap = _is_timed(counts) & _is_timed(added) & (gap_seconds >= DAY / SECOND)
    keeps_longer_gap = (
        (before_gap[:, ALL_TIME_COLUMN] >= 0)
        & (_count_users(counts) - _count_users(before_gap) < _MIN_USERS_AFTER_GAP)
        & (gap_seconds < latest - before_gap[:, LATEST_COLUMN])
    )
    has_gap &= ~keeps_longer_gap
    before_gap[has_gap] = counts[has_gap]
    advances = added[:, LATEST_COLUMN] > latest + 10
    rows["previous_latest"][advances] = latest[advances]
    np.logaddexp2(counts, added, out=counts)


def subtract_counts(rows: ItemCounts, removed: DecayedCounts) -> ItemCounts:
    """Return `rows` [items] minus `removed` [items, len(HALF_LIVES)].

    The all-time count is exact. Where the remainder of a decayed column is below its rounding
    error, it is estimated from the next slower column.
    """
    rows = rows.copy()
    counts, before_gap = rows["counts"], rows["before_gap"]
    user_counts = _count_users(counts) - _count_users(removed)
    log_users = np.log2(user_counts.clip(min=1))

    def subtract_column(
        column: int, estimated_times: NDArray[np.float64], log_count: float | NDArray[np.float64]
    ) -> None:
        """`estimated_times` are in microseconds, and NaN where there is no estimate."""
        old = counts[:, column]
        share = 1 - np.exp2((removed[:, column] - old).clip(-1000, 0))
        is_resolved = share > _RELATIVE_PRECISION * (1 + np.abs(old))
        estimate = np.nan_to_num(estimated_times / HALF_LIVES[column] + log_count, nan=LOG_ZERO)
        exact = old + np.log2(np.where(is_resolved, share, 1))
        is_changed = (removed[:, column] > LOG_ZERO / 2) & (old > LOG_ZERO / 2)
        old[is_changed] = np.where(is_resolved, exact, np.minimum(old, estimate))[is_changed]

    def compute_equivalent_times(
        column: int, log_count: float | NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """The time at which 2 ** `log_count` simultaneous users would give this column."""
        values = counts[:, column]
        return np.where(values > LOG_ZERO / 2, (values - log_count) * HALF_LIVES[column], np.nan)

    typical_times = np.full(len(rows), np.nan)
    for column in COUNT_COLUMNS[1:]:
        subtract_column(column, typical_times, log_users)
        typical_times = compute_equivalent_times(column, log_users)

    fastest, second_fastest = (compute_equivalent_times(COUNT_COLUMNS[n], 0) for n in (-1, -2))
    max_latest = np.where(np.isnan(fastest), second_fastest, fastest)
    previous_latest = rows["previous_latest"] * SECOND
    is_recent = previous_latest > max_latest - 4 * HOUR  # an older one has missed some events
    subtract_column(
        LATEST_COLUMN, np.where(is_recent, np.minimum(max_latest, previous_latest), max_latest), 0
    )
    # The remaining users are spread between the removed first event and their typical time.
    old_earliest = -counts[:, EARLIEST_COLUMN] * SECOND
    span = compute_equivalent_times(COUNT_COLUMNS[1], log_users) - old_earliest
    subtract_column(EARLIEST_COLUMN, old_earliest + span / user_counts.clip(min=1), 0)
    counts[:, ALL_TIME_COLUMN] = log_users

    # `before_gap` stays valid only if all removed events came after the gap. If none is left there,
    # it is the exact result.
    is_after_gap = _is_timed(removed) & (
        -removed[:, EARLIEST_COLUMN] > before_gap[:, LATEST_COLUMN] + 60
    )
    is_restored = is_after_gap & (_count_users(before_gap) == user_counts)
    counts[is_restored] = before_gap[is_restored]
    rows["previous_latest"][is_restored] = LOG_ZERO
    before_gap[is_restored | ~is_after_gap] = LOG_ZERO
    rows[user_counts < 1] = create_item_counts(1)
    return rows


def _is_timed(counts: DecayedCounts) -> NDArray[np.bool_]:
    return counts[:, LATEST_COLUMN] > LOG_ZERO / 2


def _count_users(counts: DecayedCounts) -> NDArray[np.float64]:
    return np.rint(np.exp2(counts[:, ALL_TIME_COLUMN].clip(min=-60)))
