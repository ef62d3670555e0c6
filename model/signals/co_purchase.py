"""The co-purchase signal: items that share orders with a basket's items.

A shop sells one product under many ids, most of which have few orders. So an item's orders are
pooled with those of its content neighbors. A new item has only its neighbors' orders.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextitem.model.arrays import Bitmap, CompactIndices, Floats, Indices
from nextitem.model.jit import kernel
from nextitem.model.ranking.batch import AllowedItems, Candidates, QueryBatch, select_top_items
from nextitem.model.ranking.features import CO_PURCHASE_FEATURES, Features
from nextitem.model.ranking.scorer import TASK_INDICES
from nextitem.model.signals.content import ContentSignal, compute_text_cosines, search_text
from nextitem.model.signals.interface import SignalInput

# The share of a row's item's orders that contain `item`: unweighted, and with more weight for small
# orders. A row ends at its first item of -1.
CO_PURCHASE_DTYPE = np.dtype([("item", "<i4"), ("share", "<f4"), ("small_share", "<f4")])
# An item's order count, and its mean share of any item's orders.
ORDER_STATISTICS_DTYPE = np.dtype([("count", "<f4"), ("base_share", "<f4")])

_CANDIDATE_COUNT = 48
_MAX_POOLED_ITEMS = 8  # the newest items of a basket, whose content neighbors are pooled
_NEIGHBOR_COUNT = 12  # for each of them
_MIN_NEIGHBOR_COSINE = 0.4
_MAX_IMPUTED_ORDERS = 200  # from all neighbors of one item
_SHARE_SMOOTHING_COUNT = 3  # orders; training adds as many to the denominator of a share
_LIFT_SMOOTHING_COUNT = 2  # added to the observed and the expected order count
_TOGETHER = TASK_INDICES["together"]


class CoPurchaseCounts(NamedTuple):
    neighbors: NDArray[np.void]  # [model items, n] of CO_PURCHASE_DTYPE
    order_statistics: NDArray[np.void]  # [model items] of ORDER_STATISTICS_DTYPE


class _Baskets(NamedTuple):
    """Each query's basket items, then their content neighbors."""

    offsets: Indices  # [queries + 1]
    items: Indices
    order_counts: Floats  # the weight of each item, in orders
    share_weights: Floats  # its weight in the mean over the basket's items


@dataclass(frozen=True)
class CoPurchaseSignal:
    counts: CoPurchaseCounts
    ordered_items: Bitmap  # the items that have at least one order
    content: ContentSignal

    source_name = "order"
    feature_names = CO_PURCHASE_FEATURES

    def retrieve_candidates(self, inputs: SignalInput, scale: int) -> Indices | None:
        """Items that are in the basket's orders more often than their popularity explains."""
        if (baskets := self._get_baskets(inputs)) is None:
            return None
        accumulator, count = inputs.workspace.score_accumulator, _CANDIDATE_COUNT * scale
        return _retrieve_candidates(baskets, inputs.allowed, self.counts, accumulator, count)

    def add_features(self, inputs: SignalInput, candidates: Candidates, features: Features) -> None:
        if (baskets := self._get_baskets(inputs)) is not None:
            numbers = inputs.workspace.candidate_numbers
            _add_features(inputs.batch, candidates, baskets, self.counts, numbers, features)

    def _get_baskets(self, inputs: SignalInput) -> _Baskets | None:
        if "baskets" not in inputs.memo:
            has_basket = _TOGETHER in inputs.task_indices.tolist()
            is_needed = has_basket and len(self.counts.order_statistics)
            inputs.memo["baskets"] = self._build_baskets(inputs) if is_needed else None
        baskets: _Baskets | None = inputs.memo["baskets"]
        return baskets

    def _build_baskets(self, inputs: SignalInput) -> _Baskets:
        batch = inputs.batch
        basket_sizes = batch.context_counts * (inputs.task_indices == _TOGETHER)
        rows = np.arange(len(basket_sizes)).repeat(basket_sizes)
        lags = basket_sizes.cumsum()[rows] - np.arange(len(rows))  # 1 for a basket's newest item
        items = batch.items[batch.offsets[rows + 1] - lags]
        counts, weights = self._get_order_counts(items), np.ones(len(items), np.float32)
        if not self.content.is_empty:
            is_pooled = lags <= _MAX_POOLED_ITEMS
            neighbors, imputed_counts = self._estimate_orders(inputs, items[is_pooled])
            # Shares are smoothed towards the neighbors' mean, which a new item equals.
            prior_weights = _SHARE_SMOOTHING_COUNT / (counts[is_pooled] + _SHARE_SMOOTHING_COUNT)
            prior_weights /= imputed_counts.sum(axis=1) + 1
            used = sources, _ = imputed_counts.nonzero()
            rows = np.concatenate([rows, rows[is_pooled][sources]])
            items = np.concatenate([items, neighbors[used]])
            counts = np.concatenate([counts, imputed_counts[used]])
            weights = np.concatenate([weights, imputed_counts[used] * prior_weights[sources]])
        order = rows.argsort(kind="stable")
        offsets = rows[order].searchsorted(np.arange(len(basket_sizes) + 1))
        return _Baskets(offsets, items[order], counts[order], weights[order])

    def _estimate_orders(self, inputs: SignalInput, items: Indices) -> tuple[Indices, Floats]:
        """Return [items, _NEIGHBOR_COUNT] of content neighbors, and the orders taken from each."""
        table, workspace, starts = self.content.table, inputs.workspace, np.arange(len(items))
        no_overrides = np.zeros(1, bool), np.arange(2), np.full(1, -1, np.int32)
        ordered = AllowedItems(self.ordered_items, *no_overrides)
        neighbors = search_text(
            table, items, starts, starts + 1, ordered, workspace, _NEIGHBOR_COUNT
        )
        cosines = compute_text_cosines(table, items, neighbors, workspace.token_numbers)
        cosines *= (neighbors >= 0) & (neighbors != items[:, None])
        counts = self._get_order_counts(neighbors) * cosines**2 * (cosines >= _MIN_NEIGHBOR_COSINE)
        counts *= np.minimum(1, _MAX_IMPUTED_ORDERS / (counts.sum(axis=1, keepdims=True) + 1))
        return neighbors, counts

    def _get_order_counts(self, items: Indices) -> Floats:
        statistics = self.counts.order_statistics
        counts: Floats = statistics.take(items, mode="clip")["count"] * (items < len(statistics))
        return counts


@kernel
def _retrieve_candidates(
    baskets: _Baskets,
    allowed: AllowedItems,
    counts: CoPurchaseCounts,
    accumulator: Floats,
    count: int,
) -> Indices:
    output = np.full((len(baskets.offsets) - 1, count), -1)
    for row in range(len(output)):
        start, stop, touched_count = baskets.offsets[row], baskets.offsets[row + 1], 0
        touched = np.empty((stop - start) * counts.neighbors.shape[1] + 1, np.intp)
        for source in range(start, stop):
            order_count = baskets.order_counts[source]
            if order_count > 0:
                for entry in counts.neighbors[baskets.items[source]]:
                    item = entry["item"]
                    if item < 0:
                        break
                    touched[touched_count] = item
                    touched_count += accumulator[item] == 0
                    evidence = order_count**0.75 * (entry["share"] + entry["small_share"])
                    base_share = counts.order_statistics[item]["base_share"]
                    accumulator[item] += evidence / base_share**0.3
        select_top_items(accumulator, touched[:touched_count], allowed, row, output[row])
    return output


@kernel
def _add_features(
    batch: QueryBatch,
    candidates: Candidates,
    baskets: _Baskets,
    counts: CoPurchaseCounts,
    candidate_numbers: CompactIndices,
    features: Features,
) -> None:
    for row, basket_size in enumerate(batch.context_counts):
        first, last = candidates.offsets[row], candidates.offsets[row + 1]
        for index in range(first, last):
            candidate_numbers[candidates.items[index]] = index + 1

        start, total_order_count = baskets.offsets[row], 0.0
        for source in range(start, baskets.offsets[row + 1]):
            order_count = baskets.order_counts[source]
            if order_count > 0:
                total_order_count += order_count
                weight = baskets.share_weights[source] / basket_size
                for entry in counts.neighbors[baskets.items[source]]:
                    if entry["item"] >= 0 and candidate_numbers[entry["item"]]:
                        record = features[candidate_numbers[entry["item"]] - 1]
                        record["pooled_order_share"] += order_count * entry["share"]
                        record["order_share"] += weight * entry["share"]
                        record["small_order_share"] += weight * entry["small_share"]
                        record["order_coverage"] += weight

        for index in range(first, last):
            item, record = candidates.items[index], features[index]
            candidate_numbers[item] = 0
            observed = record["pooled_order_share"]
            if observed:
                expected = total_order_count * counts.order_statistics[item]["base_share"]
                lift = (observed + _LIFT_SMOOTHING_COUNT) / (expected + _LIFT_SMOOTHING_COUNT)
                pooled_share = observed / (total_order_count + _LIFT_SMOOTHING_COUNT)
                record["order_lift"] = max(0, math.log(lift))
                record["pooled_order_share"] = math.sqrt(pooled_share)
                record["order_share"] = math.sqrt(record["order_share"])
                record["small_order_share"] = math.sqrt(record["small_order_share"])
