import numpy as np
import pytest
from cyclic_dataset import NOW, rank_history, set_popularity

from nextitem.model.aggregation import decayed_counts
from nextitem.model.recommender import Recommender
from nextitem.times import DAY, SECOND, UNTIMED


def test_a_quiet_month_and_five_clicks_leave_the_trend_as_it_was():
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(10, 2010)
    drawn = rng.choice(2000, 20_000, p=shares / shares.sum())
    events = [(f"p{item}", NOW - int(rng.random() * 60 * DAY)) for item in drawn]
    before, after = Recommender(None), Recommender(None)
    set_popularity(before, events)
    set_popularity(after, events + [(f"p{1990 + click}", NOW + 30 * DAY) for click in range(5)])
    assert rank_history(after).item_ids == rank_history(before).item_ids


def test_old_data_trends_as_it_did_when_it_was_new():
    events = [("old", NOW - 50 * DAY)] * 300 + [("hot", NOW)] * 100
    then, now = Recommender(None), Recommender(None)
    set_popularity(then, [(item, time - 7000 * DAY) for item, time in events])
    set_popularity(now, events)
    assert rank_history(then).item_ids == rank_history(now).item_ids == ["hot", "old"]
    assert rank_history(then).scores == pytest.approx(rank_history(now).scores, abs=1e-3)


def test_tallies_join_in_any_order():
    rng = np.random.default_rng(1)
    items, times = rng.integers(9, size=500), NOW + rng.integers(30 * DAY, size=500)
    parts = [
        decayed_counts.compute_decayed_counts(items[part], times[part], 9)
        for part in (slice(200, 500), slice(200))
    ]
    assert np.logaddexp2(*parts) == pytest.approx(
        decayed_counts.compute_decayed_counts(items, times, 9), abs=1e-5
    )


def test_an_item_is_as_old_as_its_first_event_unless_most_of_them_have_no_time():
    items = np.array([0, 0, 1, *[2] * 50])
    times = np.array([NOW - 9 * DAY, NOW, UNTIMED, *[UNTIMED] * 49, NOW])
    first = decayed_counts.estimate_first_event_times(
        decayed_counts.compute_decayed_counts(items, times, 4)
    )
    assert first[0] == pytest.approx(NOW - 9 * DAY, abs=SECOND)
    assert first[1] == first[3] == UNTIMED
    assert first[2] < NOW - 100 * DAY


def test_todays_story_leads_where_there_is_one_a_day():
    ranker = Recommender(None)
    set_popularity(
        ranker,
        [(f"d{day}", NOW + day * DAY + n * 800 * SECOND) for day in range(300) for n in range(100)],
    )
    assert rank_history(ranker, k=3).item_ids == ["d299", "d298", "d297"]
