"""The rules that apply before retrieval: which items may be listed, and how each is weighted."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nextitem.model.arrays import Bitmap, Floats, Indices, Mask
from nextitem.model.item_index.filters import AGE_FIELD, CATEGORY_FIELD, Filter, compute_age_mask
from nextitem.model.jit import kernel
from nextitem.model.ranking.query import Boost, Query

if TYPE_CHECKING:
    from nextitem.model.ranking.state import RankingSnapshot

_MAX_CACHE_ENTRIES, _MIN_CACHE_ENTRIES, _MAX_CACHE_BYTES = 256, 4, 16 * 2**20
_MIN_WEIGHT_RATIO = 0.01  # of the median; a value of zero or less counts as this


class RuleSet(NamedTuple):
    """The part of a query that is the same for any user. Queries that share it are batched."""

    filters: tuple[Filter, ...]
    boosts: tuple[Boost, ...]
    weight_by: str | None
    weight: float

    @classmethod
    def from_query(cls, query: Query) -> RuleSet:
        filters = query.filters
        if query.categories:
            filters = (*filters, Filter(CATEGORY_FIELD, "=", tuple(query.categories)))
        return cls(filters, query.boosts, query.weight_by, query.weight if query.weight_by else 0)

    def list_filters(self) -> list[Filter]:
        """Return the filters, and those of the boosts."""
        return [*self.filters, *(rule for boost in self.boosts for rule in boost.filters)]


def match_filters(snapshot: RankingSnapshot, filters: Sequence[Filter], items: Indices) -> Mask:
    """Return which of `items` pass all `filters`, whether or not they can be listed."""
    mask, item_table = np.ones(len(items), bool), snapshot.item_table
    for item_filter in filters:
        if item_filter.field == AGE_FIELD:
            mask &= compute_age_mask(item_filter, snapshot.get_first_known_times(items))
        else:
            read_rows = partial(item_table.item_index.fields.compute_filter_mask, item_filter)
            mask &= item_table.read_catalogue(read_rows, items, item_filter.operator == "!=")
    return mask


def compute_log_weights(
    snapshot: RankingSnapshot, rule_set: RuleSet, items: Indices
) -> dict[str, Floats]:
    """Return what `boosts` and `weight_by` add to each score, under their names in explanations."""
    log_weights, item_index = {}, snapshot.item_table.item_index
    if rule_set.boosts:
        log_weights["boost"] = np.zeros(len(items), np.float32)
        for filters, factor in rule_set.boosts:
            log_weights["boost"][match_filters(snapshot, filters, items)] += math.log(factor)
    if field := rule_set.weight_by:
        read_rows = partial(item_index.fields.compute_numbers, field)
        values = snapshot.item_table.read_catalogue(read_rows, items, np.nan)
        ratios = (values / np.float32(item_index.fields.get_median(field))).clip(
            _MIN_WEIGHT_RATIO, 1e30
        )
        log_weights["weight"] = np.nan_to_num(np.log(ratios)) * np.float32(rule_set.weight)
    return log_weights


class Eligibility:
    """A rule set, evaluated for every item. Later changes are applied to the changed items only."""

    def __init__(self, rule_set: RuleSet, capacity: int) -> None:
        self.rule_set = rule_set
        self.revision = -1  # of the snapshot that it reflects
        self.bitmap: Bitmap = np.zeros(capacity // 8 + 1, np.uint8)  # listable and not filtered out
        is_weighted = rule_set.boosts or rule_set.weight_by
        self.log_weights = np.zeros(capacity, np.float32) if is_weighted else None
        # Ages pass with the wall clock, even while nothing else changes.
        uses_age = any(rule.field == AGE_FIELD for rule in rule_set.list_filters())
        self._expiry_time = (time.time() // 60 + 1) * 60 if uses_age else None
        self._filter_bitmap = np.full_like(self.bitmap, 255)
        self._median = self._refresh_count = -1.0
        self._derived: dict[Hashable, tuple[Any, list[Indices]]] = {}  # values, and their changes

    @property
    def is_expired(self) -> bool:
        return self._expiry_time is not None and time.time() >= self._expiry_time

    @property
    def byte_count(self) -> int:
        values = [self.bitmap, self._filter_bitmap, self.log_weights]
        for value, _ in list(self._derived.values()):
            values += value if isinstance(value, tuple) else [value]
        return sum(value.nbytes for value in values if isinstance(value, np.ndarray))

    def contains(self, items: Indices) -> Mask:
        return _get_bits(self.bitmap, items)

    def list_items(self) -> Indices:
        return np.flatnonzero(np.unpackbits(self.bitmap, bitorder="little").view(bool))

    def add_log_weights(self, scores: Floats, items: Indices) -> Floats:
        return scores if self.log_weights is None else scores + self.log_weights[items]

    def get_derived[Value](
        self,
        key: Hashable,
        build: Callable[[], Value],
        update: Callable[[Value, Indices], Value] | None = None,
    ) -> Value:
        """Return a value that is cached until the next popularity refresh.

        Args:
            key: Identifies the value.
            build: Computes it, and may read every item.
            update: Applies changes of the given items to it. None leaves it as it is.
        """
        derived = self._derived
        if (entry := derived.get(key)) is None:
            changes: list[Indices] = []
            entry = derived[key] = build(), changes
        value: Value
        value, changes = entry
        if change_count := len(changes):
            if update:
                value = update(value, np.unique(np.concatenate(changes[:change_count])))
            derived[key] = value, changes
            del changes[:change_count]
        return value

    def synchronize(self, snapshot: RankingSnapshot) -> None:
        """Apply the changes up to `snapshot`."""
        changed, median = snapshot.get_changed_items(self.revision), -1.0
        if field := self.rule_set.weight_by:
            median = np.nan_to_num(snapshot.item_table.item_index.fields.get_median(field))
        if median != self._median or self.revision < 0:
            changed, self._median = None, median

        items = np.arange(snapshot.item_count) if changed is None else changed
        if self.rule_set.filters:
            set_bits(
                self._filter_bitmap, items, match_filters(snapshot, self.rule_set.filters, items)
            )
        if self.log_weights is not None:
            self.log_weights[items] = sum(
                compute_log_weights(snapshot, self.rule_set, items).values()
            )

        if changed is None or self._refresh_count != snapshot.refresh_count:
            self.bitmap = self._filter_bitmap & snapshot.listable_bitmap
            self._derived, self._refresh_count = {}, snapshot.refresh_count
        else:
            set_bits(
                self.bitmap,
                items,
                snapshot.are_listable(items) & _get_bits(self._filter_bitmap, items),
            )
            for _, changes in list(self._derived.values()):
                changes.append(changed)
        self.revision = snapshot.revision


class EligibilityCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, Eligibility] = {}  # the least recently synchronized first
        self._lock = threading.Lock()

    def get_eligibility(self, snapshot: RankingSnapshot, rule_set: RuleSet) -> Eligibility:
        eligibility = self._entries.get(rule_set)
        if eligibility and eligibility.revision >= snapshot.revision and not eligibility.is_expired:
            return eligibility
        with self._lock:
            eligibility = self._entries.pop(rule_set, None)
            if eligibility is None or eligibility.is_expired:
                eligibility = Eligibility(rule_set, snapshot.item_table.capacity)
                self._evict_entries()
            if eligibility.revision < snapshot.revision:
                eligibility.synchronize(snapshot)
            self._entries[rule_set] = eligibility
            return eligibility

    def _evict_entries(self) -> None:
        entries = self._entries
        byte_count = sum(eligibility.byte_count for eligibility in entries.values())
        while len(entries) >= (
            _MIN_CACHE_ENTRIES if byte_count > _MAX_CACHE_BYTES else _MAX_CACHE_ENTRIES
        ):
            byte_count -= entries.pop(next(iter(entries))).byte_count


def _get_bits(bitmap: Bitmap, items: Indices) -> Mask:
    bits: Mask = bitmap[items >> 3] >> (items & 7) & 1 != 0
    return bits


@kernel
def set_bits(bitmap: Bitmap, items: Indices, values: Mask) -> None:
    for index, item in enumerate(items):
        bitmap[item >> 3] = bitmap[item >> 3] & ~(1 << (item & 7)) | values[index] << (item & 7)
