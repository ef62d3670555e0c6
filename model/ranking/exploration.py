"""Exploration: list positions for cold items, which have few users. New items come first."""

import math
import random
import time
from typing import NamedTuple

import numpy as np

from nextitem.model.arrays import Bitmap, Floats, Indices, Mask
from nextitem.model.ranking.batch import remove_disallowed
from nextitem.model.ranking.eligibility import Eligibility, set_bits
from nextitem.model.ranking.features import Features
from nextitem.model.ranking.query import Query
from nextitem.model.ranking.state import RankingSnapshot
from nextitem.model.signals.content import search_text
from nextitem.model.signals.interface import SignalInput
from nextitem.times import DAY, SECOND, UNTIMED

_MAX_COLD_START_USERS = 2.5
_MAX_NEW_ITEM_AGE = 30 * DAY
_MIN_BACKFILL_DELAY = 2 * DAY  # from an item's first event to its arrival in the catalogue
_CANDIDATE_COUNT = 12  # of each pool by content, and as many again at random
_MAX_SAMPLE_SIZE = 4096  # items of a pool, from which the random ones are drawn
_NOISE = 0.5  # in units of exploration score, so that near-duplicates take turns
_NEW_ITEM_BONUS = 100


class _Pool(NamedTuple):
    bitmap: Bitmap
    sample: Indices


def compute_seed(query: Query) -> int:
    """Equal on every replica until the user's next event. With no history, it is random."""
    keys = query.history.items
    return int(keys[-1]) + len(keys) if len(keys) else random.getrandbits(64)


def choose_positions(query: Query, seed: int) -> list[int]:
    """Return positions from 0 on this page. A fraction of one is given to that share of users."""
    phase, served_count = seed % 1000 / 1000, len(query.served)
    count = math.floor((served_count + query.k) * query.explore + phase + 1e-9)
    count -= math.floor(served_count * query.explore + phase + 1e-9)
    return [(number + 1) * query.k // count - 1 for number in range(count)]


def retrieve_cold_items(
    snapshot: RankingSnapshot, inputs: SignalInput, seeds: list[int], scale: int
) -> list[Indices]:
    """Return blocks of [queries, n]: new items and other cold items, by content and at random."""
    batch, count, blocks = inputs.batch, _CANDIDATE_COUNT * scale, []
    for is_new in True, False:
        bitmap, sample = _get_pool(snapshot, inputs.eligibility, is_new)
        if not len(sample):
            continue
        allowed, table = inputs.allowed._replace(eligible=bitmap), snapshot.content.table
        spans = batch.starts, batch.offsets[1:]
        blocks.append(search_text(table, batch.items, *spans, allowed, inputs.workspace, count))
        starts = np.array([seed % len(sample) for seed in seeds])[:, None]
        draws = (starts + np.arange(count) * max(1, len(sample) // count)) % len(sample)
        blocks.append(remove_disallowed(allowed, sample[draws]))
    return blocks


def compute_exploration_scores(
    snapshot: RankingSnapshot,
    eligibility: Eligibility,
    items: Indices,
    features: Features,
    seed: int,
) -> Floats:
    """Return how well each of `items` suits an exploration position, or -inf if it is not cold."""
    mixed_keys = snapshot.item_table.keys[items] ^ np.uint64(seed % 2**64)
    noise = (mixed_keys * np.uint64(0x9E3779B97F4A7C15) >> 40).astype(np.float32) * (_NOISE / 2**24)
    scores = 4 * features["text_max"] + 16 * features["text_mean"] + 0.2 * features["network"]
    scores += noise - features["users"]
    scores[_compute_new_mask(snapshot, eligibility, items)] += _NEW_ITEM_BONUS
    return np.where(_compute_cold_mask(snapshot, items), scores, np.float32(-np.inf))


def _get_pool(snapshot: RankingSnapshot, eligibility: Eligibility, is_new: bool) -> _Pool:
    def update_pool(pool: _Pool, changed: Indices) -> _Pool:
        items = np.union1d(pool.sample, changed) if len(pool.sample) else changed
        is_member = eligibility.contains(items) & _compute_cold_mask(snapshot, items)
        is_member &= _compute_new_mask(snapshot, eligibility, items) == is_new
        set_bits(pool.bitmap, items, is_member)
        members = items[is_member]
        return _Pool(pool.bitmap, members[:: len(members) // _MAX_SAMPLE_SIZE + 1].copy())

    def build_pool() -> _Pool:
        empty_pool = _Pool(np.zeros_like(eligibility.bitmap), np.empty(0, np.intp))
        return update_pool(empty_pool, eligibility.list_items())

    return eligibility.get_derived(("exploration_pool", is_new), build_pool, update_pool)


def _compute_cold_mask(snapshot: RankingSnapshot, items: Indices) -> Mask:
    """Anyone can invent an id, so an item needs a catalogue entry or a second user."""
    user_counts = snapshot.popularity.table.user_counts[items]
    is_confirmed = (snapshot.item_table.flags[items] != 0) | (user_counts > 1.5)
    is_cold: Mask = (user_counts < _MAX_COLD_START_USERS) & is_confirmed
    return is_cold


def _compute_new_mask(snapshot: RankingSnapshot, eligibility: Eligibility, items: Indices) -> Mask:
    """Return which items arrived recently, and not in a backfill of the shop's existing catalogue.

    A backfill shows in items whose events predate their arrival. Its other items are dead stock.
    """

    def compute_cutoff() -> int:
        all_items = np.arange(snapshot.item_count)
        added_times = snapshot.item_table.get_added_times(all_items)
        is_backfilled = (
            snapshot.get_first_known_times(all_items) < added_times - _MIN_BACKFILL_DELAY
        )
        backfill_time = int(added_times[is_backfilled].max(initial=UNTIMED))
        return max(backfill_time, int(time.time() * SECOND) - _MAX_NEW_ITEM_AGE)

    cutoff = eligibility.get_derived("new_item_cutoff", compute_cutoff)
    return snapshot.get_first_known_times(items) > cutoff
