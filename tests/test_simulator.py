"""The structure planted in the simulated shop, measured from its events alone."""

import csv
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextitem.errors import UserError
from nextitem.simulator import (
    AISLE_SIZE,
    EVENT_TYPES,
    NEW_YEAR_2026,
    SET_SIZE,
    describe_item,
    get_follow_on_items,
    simulate_shop,
)
from nextitem.times import DAY, SECOND

LOG = simulate_shop().log
SEQUENCES = np.split(LOG.items, LOG.offsets[1:-1])
LONG_SEQUENCES = [sequence for sequence in SEQUENCES if len(sequence) >= 40]


def test_simulate_shop_is_deterministic_for_a_seed():
    repeated, other = simulate_shop().log, simulate_shop(seed=1).log
    assert np.array_equal(repeated.items, LOG.items)
    assert np.array_equal(repeated.times, LOG.times)
    assert not np.array_equal(other.items, LOG.items)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(users=st.integers(1, 12_000), items=st.integers(1, 300), extra=st.integers(0, 2_000))
def test_simulate_shop_returns_a_valid_log_for_any_size(users, items, extra):
    log = simulate_shop(users=users, items=items, events=users + extra).log
    assert (len(log.offsets), len(log.item_ids)) == (users + 1, items)
    assert len(log.items) == len(log.times) == log.offsets[-1] == users + extra
    assert np.diff(log.offsets).min() >= 1
    assert 0 <= log.items.min() <= log.items.max() < items
    assert np.all(np.delete(np.diff(log.times), log.offsets[1:-1] - 1) >= SECOND)
    assert NEW_YEAR_2026 - 91 * DAY < log.times.min() <= log.times.max() < NEW_YEAR_2026


def test_simulate_shop_rejects_fewer_events_than_users():
    with pytest.raises(UserError, match="at least 10 events"):
        simulate_shop(users=10, events=9)


def test_users_have_most_events_in_one_aisle():
    top_aisle_shares = [
        np.bincount(sequence // AISLE_SIZE).max() / len(sequence) for sequence in LONG_SEQUENCES
    ]
    assert np.mean(top_aisle_shares) > 0.5  # of eight aisles


def test_items_are_often_followed_by_the_next_of_their_set():
    assert [describe_item(item)[0] for item in (0, get_follow_on_items(np.int64(0)))] == [
        "Alder Espresso Machine",
        "Alder Grinder",
    ]
    followed = np.concatenate(
        [sequence[1:] == get_follow_on_items(sequence[:-1]) for sequence in SEQUENCES]
    )
    assert 0.38 < followed.mean() < 0.45


def test_consumables_are_the_most_repeated_items():
    modal_items = np.array([np.bincount(sequence).argmax() for sequence in LONG_SEQUENCES])
    assert (
        np.mean(modal_items % SET_SIZE == SET_SIZE - 1) > 0.5
    )  # one product in six is a consumable


def test_item_popularity_changes_between_weeks():
    week = (NEW_YEAR_2026 - LOG.times) // (7 * DAY)
    recent, earlier = (np.bincount(LOG.items[week == ago], minlength=960) for ago in (1, 8))
    assert np.sum(recent > 3 * earlier + 30) >= 4
    assert np.sum(earlier > 3 * recent + 30) >= 4


def test_popularity_has_a_long_tail():
    counts = np.sort(np.bincount(LOG.items))[::-1]
    assert counts[:96].sum() > 0.3 * counts.sum()
    assert counts[0] > 10 * np.median(counts)


def test_describe_item_returns_unique_titles():
    assert len({describe_item(item)[0] for item in range(5_000)}) == 5_000


def test_written_files_match_the_log_and_are_labelled_as_simulated(tmp_path):
    shop = simulate_shop(users=5, items=12, events=50)
    shop.write_events(tmp_path / "it's events.csv")
    shop.write_items(tmp_path / "items.csv")
    events = list(csv.DictReader((tmp_path / "it's events.csv").read_text().splitlines()))
    items = list(csv.DictReader((tmp_path / "items.csv").read_text().splitlines()))
    assert [row["item_id"] for row in events] == [shop.log.item_ids[i] for i in shop.log.items]
    assert [int(row["timestamp"]) * SECOND for row in events] == shop.log.times.tolist()
    assert items[1].pop("image").startswith("data:image/svg+xml,")
    assert items[1] == {
        "item_id": "sim-1",
        "title": "Alder Grinder (simulated)",
        "categories": "Coffee",
        "price": "59.99",
        "margin": "10.2",
        "brand": "Alder",
        "colour": "Black",
        "family": "family-1",
    }


def test_add_orders_adds_types_values_order_ids_variants_and_new_items(tmp_path):
    shop = simulate_shop(users=1_000, events=30_000).add_orders()
    shop.write_events(tmp_path / "events.csv")
    shop.write_items(tmp_path / "items.csv")
    events = list(csv.DictReader((tmp_path / "events.csv").read_text().splitlines()))
    items = {
        row["item_id"]: row
        for row in csv.DictReader((tmp_path / "items.csv").read_text().splitlines())
    }

    assert len(events) == 30_000
    assert {row["type"] for row in events} == set(EVENT_TYPES.values())
    assert np.all(np.delete(np.diff(shop.log.times), shop.log.offsets[1:-1] - 1) >= 0)
    for before, row in pairwise(events):
        has_value = row["type"] in ("purchase", "refund")
        assert row["value"] == (items[row["item_id"]]["price"] if has_value else "")
        if row["type"] == "refund":
            assert (before["user_id"], before["item_id"]) == (row["user_id"], row["item_id"])
            assert (before["type"], before["order_id"]) == ("purchase", row["order_id"])
    purchases = [row for row in events if row["type"] == "purchase"]
    orders = {(row["user_id"], row["timestamp"], row["order_id"]) for row in purchases}
    assert (
        len(orders) == len({order[:2] for order in orders}) == len({order[2] for order in orders})
    )
    assert all(0 < float(row["margin"]) < float(row["price"]) for row in items.values())
    lines = Counter((row["user_id"], row["timestamp"]) for row in events if row["value"])
    assert np.mean([count > 1 for count in lines.values()]) > 0.4
    assert set(Counter(row["family"] for row in items.values()).values()) == {2, 3}
    assert {"sim-117", "sim-959"} <= items.keys() - {row["item_id"] for row in events}
    recent = shop.log.times[shop.log.items % AISLE_SIZE == AISLE_SIZE - SET_SIZE]
    assert recent.min() > NEW_YEAR_2026 - 7 * DAY
