"""The per-item statistics in a bundle: co-visitation, co-purchase, repeats and popularity."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from nextitem.model.aggregation.covisitation import COVISITATION_WINDOW
from nextitem.model.aggregation.decayed_counts import DecayedCounts, compute_decayed_counts
from nextitem.model.aggregation.first_interactions import BOT_EVENTS_PER_HOUR
from nextitem.model.arrays import Floats, Indices, Mask
from nextitem.model.bundle.artifacts import ItemCounts
from nextitem.model.signals.co_purchase import CO_PURCHASE_DTYPE, ORDER_STATISTICS_DTYPE
from nextitem.model.signals.covisitation import BACKWARD_WEIGHT, NEIGHBOR_DTYPE, NeighborTable
from nextitem.times import SECOND, UNTIMED
from nextitem.training.dataset import EventLog, concatenate_ranges
from nextitem.training.orders import find_order_offsets

_MAX_COVISITATION_EVENTS = 3_000_000  # the newest are counted
_BOT_RUN_DURATION = 300 * SECOND
_MAX_NEIGHBORS = 64  # per item
_MAX_TABLE_ENTRIES = 2_000_000  # so a large catalogue has fewer neighbors per item
_MAX_ORDER_LINE_PAIRS = 30_000_000  # the newest orders are counted
_MAX_ORDER_LINES = 200  # a larger order is an inventory dump or a crawler
_SORT_CHUNK_ENTRIES = 2_000_000


def compute_item_counts(log: EventLog) -> ItemCounts:
    """`log` must hold only positive events."""
    item_count = len(log.item_ids)
    user_counts = np.bincount(log.items[log.is_first_interaction], minlength=item_count)
    event_counts = np.minimum(np.bincount(log.items, minlength=item_count), 10 * user_counts)
    co_purchases, order_statistics = _build_co_purchase_table(log)
    return ItemCounts(
        covisitation=_build_covisitation_table(log),
        co_purchase=co_purchases,
        order_statistics=order_statistics,
        repeat_rates=np.log((event_counts + 5) / (user_counts + 5)).astype(np.float32),
        purchase_counts=_count_buyers(log),
    )


def compute_final_decayed_counts(log: EventLog) -> DecayedCounts:
    """The popularity counts that the service would have after all events of `log`."""
    events = np.flatnonzero(log.is_first_interaction)
    return compute_decayed_counts(
        log.items[events], log.get_counted_times(events), len(log.item_ids)
    )


def count_item_pairs(log: EventLog, events: Indices, window: int) -> sparse.csr_array:
    """[earlier item, later item]: each of `events` with the user's `window` previous events.

    A pair that is n events apart counts 1 / n.
    """
    item_count, distances = len(log.item_ids), np.arange(1, window + 1)
    counts = sparse.csr_array((item_count, item_count), dtype=np.float32)
    for chunk in np.array_split(events, len(events) // 400_000 + 1):
        rows, columns = np.nonzero((chunk - log.offsets[log.users[chunk]])[:, None] >= distances)
        weights, later_events = (1 / distances).astype(np.float32)[columns], chunk[rows]
        pairs = log.items[later_events - distances[columns]], log.items[later_events]
        counts = counts + sparse.csr_array((weights, pairs), counts.shape)
    return counts


def count_co_purchases(log: EventLog, weight_by_size: bool) -> tuple[sparse.csr_array, Floats]:
    """The number of orders that contain each pair of items [items, items], and each item [items].

    `weight_by_size` weights an order inversely to its line count, so that wholesale orders do not
    dominate.
    """
    offsets = find_order_offsets(log)
    line_counts = np.diff(offsets)
    orders = np.flatnonzero((line_counts > 1) & (line_counts <= _MAX_ORDER_LINES))
    orders = orders[(-log.times[offsets[orders]]).argsort(kind="stable")]
    orders = orders[(line_counts[orders] ** 2).cumsum() <= _MAX_ORDER_LINE_PAIRS]
    items = log.items[concatenate_ranges(offsets[orders], offsets[orders + 1])]
    incidence = sparse.csr_array(
        (np.ones(len(items), np.float32), items, np.append(0, line_counts[orders].cumsum())),
        (len(orders), len(log.item_ids)),
    )
    incidence.sum_duplicates()
    incidence.data[:] = 1
    weights = 10 / (line_counts[orders] + 8) if weight_by_size else np.ones(len(orders))
    weighted = incidence.multiply(weights.astype(np.float32)[:, None]).tocsr()
    pair_counts = (incidence.T.tocsr() @ weighted).tocsr()
    return pair_counts, pair_counts.diagonal()


def _count_buyers(log: EventLog) -> Floats:
    """[items]: the number of users who bought each, or no rows if `log` has no purchases."""
    pairs = np.unique(
        log.users[log.is_purchase].astype(np.int64) << 32 | log.items[log.is_purchase]
    )
    row_count = len(log.item_ids) if len(pairs) else 0
    return np.bincount(pairs & 0xFFFFFFFF, minlength=row_count).astype(np.float32)


def _find_bot_events(log: EventLog) -> Mask:
    """[events]: the rate-limited events that are in a run too fast for a person.

    The others are counted, because people who rate films do so in bursts: over half of MovieLens's
    events are rate limited.
    """
    lag, times = BOT_EVENTS_PER_HOUR - 1, log.times
    starts = np.flatnonzero(
        (times[lag:] - times[:-lag] < _BOT_RUN_DURATION) & (times[:-lag] != UNTIMED)
    )
    starts = starts[log.users[starts] == log.users[starts + lag]]
    run_counts = np.zeros(len(times) + 1, np.int32)
    run_counts[starts] += 1
    run_counts[starts + lag + 1] -= 1
    return run_counts.cumsum(dtype=np.int32)[:-1] > 0


def _build_covisitation_table(log: EventLog) -> NeighborTable:
    events = np.flatnonzero(log.is_first_interaction & ~_find_bot_events(log))
    if len(events) > (limit := _MAX_COVISITATION_EVENTS):
        times = log.times[events]
        events = events[times >= np.partition(times, -limit)[-limit]]
        offsets_from_end = events - log.offsets[1:][log.users[events]]
        events = np.sort(events[np.lexsort((offsets_from_end, log.times[events]))[-limit:]])
    forward_counts = count_item_pairs(log, events, COVISITATION_WINDOW)
    priorities = (forward_counts + BACKWARD_WEIGHT * forward_counts.T).tocsr()
    priorities.data /= priorities.sum(axis=1)[priorities.indices] ** 0.25  # damp popular items
    table, cells, neighbors = _select_top_neighbors(priorities, NEIGHBOR_DTYPE)
    if len(neighbors):
        items = cells[0]
        table["next"][cells] = count_item_pairs(log, events, 1)[items, neighbors]
        table["after"][cells] = forward_counts[items, neighbors]
        table["before"][cells] = forward_counts[neighbors, items]
    return table


def _build_co_purchase_table(log: EventLog) -> tuple[NeighborTable, NeighborTable]:
    weighted_pairs, weighted_totals = count_co_purchases(log, weight_by_size=True)
    if not weighted_pairs.nnz:
        return np.empty((0, 0), CO_PURCHASE_DTYPE), np.empty(0, ORDER_STATISTICS_DTYPE)
    pair_counts, order_counts = count_co_purchases(log, weight_by_size=False)
    statistics = np.empty(len(order_counts), ORDER_STATISTICS_DTYPE)
    statistics["count"] = order_counts
    statistics["base_share"] = (pair_counts.sum(axis=0) + 1) / order_counts.sum()
    priorities = weighted_pairs.copy()
    priorities.data /= statistics["base_share"][priorities.indices] ** 0.3  # damp popular items
    table, cells, neighbors = _select_top_neighbors(priorities, CO_PURCHASE_DTYPE)
    if len(neighbors):
        items = cells[0]
        weighted_pairs.sort_indices()
        pair_counts.sort_indices()
        table["small_share"][cells] = weighted_pairs[items, neighbors] / (
            weighted_totals[items] + 2
        )
        table["share"][cells] = pair_counts[items, neighbors] / (order_counts[items] + 3)
    return table, statistics


def _select_top_neighbors(
    priorities: sparse.csr_array, dtype: np.dtype[np.void]
) -> tuple[NeighborTable, tuple[Indices, Indices], Indices]:
    """Select each row's off-diagonal columns of highest priority.

    Returns:
        A table with only its `item` field set, the (row, column) indices of its non-empty cells,
        and the items in those cells.
    """
    item_count, indptr = priorities.shape[0], priorities.indptr
    width = int(np.clip(_MAX_TABLE_ENTRIES // item_count, 2, _MAX_NEIGHBORS))
    table = np.zeros((item_count, width), dtype)
    table["item"] = -1
    # In chunks of rows, because sorting takes several times the matrix's memory.
    chunk_starts = np.unique(indptr.searchsorted(np.arange(0, priorities.nnz, _SORT_CHUNK_ENTRIES)))
    for start, stop in pairwise([*chunk_starts, item_count]):
        entries = slice(indptr[start], indptr[stop])
        rows = np.arange(start, stop).repeat(np.diff(indptr[start : stop + 1]))
        is_other = rows != priorities.indices[entries]
        rows, neighbors = rows[is_other], priorities.indices[entries][is_other]
        values = priorities.data[entries][is_other]
        # By row, then by descending priority.
        order = (rows - values.astype(float) / (2 * values.max(initial=1))).argsort()
        columns = np.arange(len(rows)) - rows.searchsorted(rows)
        is_top = columns < width
        table["item"][rows[is_top], columns[is_top]] = neighbors[order[is_top]]
    rows, columns = np.nonzero(table["item"] >= 0)
    return table, (rows, columns), table["item"][rows, columns].astype(np.intp)
