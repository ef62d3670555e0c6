from dataclasses import replace

import numpy as np
import pytest

from nextitem.times import DAY, SECOND
from nextitem.training.counts import compute_item_counts
from nextitem.training.dataset import EventLog


def get_neighbors(log, table, item_id):
    row = table[log.item_ids.index(item_id)]
    return {log.item_ids[entry["item"]]: entry for entry in row if entry["item"] >= 0}


def test_covisitation_ranks_the_direct_successor_first():
    log = EventLog.from_sequences(
        [["before", "a", "next", "later"], ["before", "a", "next"], ["x", "y"]]
    )
    neighbors = get_neighbors(log, compute_item_counts(log).covisitation, "a")
    assert {item_id: entry.item()[1:] for item_id, entry in neighbors.items()} == {
        "next": (2, 2, 0),
        "before": (0, 0, 2),
        "later": (0, 0.5, 0),
    }
    assert next(iter(neighbors)) == "next"


def test_covisitation_counts_one_users_repeated_clicks_once():
    log = EventLog.from_sequences([["a", "spam"] * 500, *[["a", "b"]] * 3])
    assert next(iter(get_neighbors(log, compute_item_counts(log).covisitation, "a"))) == "b"


@pytest.mark.parametrize("gap", [0, 60 * SECOND])
def test_co_purchase_counts_orders_or_in_a_log_without_orders_sessions(gap):
    log = EventLog.from_sequences([["cup", "saucer", "jam", "jar"]] * 97)
    log = replace(log, times=np.tile([0, gap, DAY, DAY + gap], 97) + 9000 * DAY)
    neighbors = get_neighbors(log, compute_item_counts(log).co_purchase, "cup")
    shares = {item_id: entry["share"] for item_id, entry in neighbors.items()}
    assert shares == pytest.approx({"saucer": 0.97})


@pytest.mark.parametrize(("gap", "expected"), [(SECOND // 5, False), (10 * SECOND, True)])
def test_covisitation_omits_300_events_in_a_minute_but_not_a_persons_burst(gap, expected):
    log = EventLog.from_sequences([["a", "b"], [f"i{n}" for n in range(300)], ["c", "d"]])
    log = replace(log, times=9000 * DAY + np.arange(304) * gap)
    table = compute_item_counts(log).covisitation
    assert [bool(get_neighbors(log, table, item_id)) for item_id in ("i0", "i299")] == [
        expected
    ] * 2
    assert get_neighbors(log, table, "a") and get_neighbors(log, table, "c")
