import pytest

from nextitem.model.aggregation.revenue import (
    MONEY_UNIT,
    CounterKey,
    compute_counts,
    encode_enrolment,
)
from nextitem.model.data.events import Event
from nextitem.model.data.histories import hash_item_ids
from nextitem.model.data.recommendation_id import encode_recommendation_id
from nextitem.model.data.roles import EventTypeMapping
from nextitem.times import DAY, SECOND

SECRET = b"0123456789abcdef"
LIST_DAY = 20_000
LIST_TIME = LIST_DAY * DAY + SECOND // 2
LIST_ID = encode_recommendation_id(
    SECRET, "v1:model::home", LIST_DAY, "ada", hash_item_ids(["tent"]).tobytes()
)
PURCHASE = Event("ada", "tent", LIST_TIME + 1, "purchase", None, LIST_ID, 100, currency="USD")


def count(*events, user_id="ada", annotations=()):
    return compute_counts(
        user_id, events, dict(annotations), mapping=EventTypeMapping(), secret=SECRET
    )


def test_compute_counts_dates_a_purchase_and_its_refund_by_their_own_days():
    purchase = PURCHASE._replace(time=LIST_TIME + DAY)
    counts = count(purchase, Event("ada", "tent", LIST_TIME + 40 * DAY, "refund", value=30))

    [click] = [key for key in counts if key.measure == "clicks"]
    assert (click.day, click.shelf, click.model) == (LIST_DAY, "home", "v1:model")
    assert counts == {
        click: 1,
        CounterKey("valued_purchases", currency="USD"): 1,
        CounterKey("purchases", LIST_DAY + 1, "home"): 1,
        CounterKey("purchased_value", LIST_DAY + 1, "home", "USD"): 100 * MONEY_UNIT,
        CounterKey("refunds", LIST_DAY + 40, "home"): 1,
        CounterKey("refunded_value", LIST_DAY + 40, "home", "USD"): 30 * MONEY_UNIT,
    }


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"recommendation_id": LIST_ID[:-9]}, "invalid_id"),
        ({"user_id": "bob"}, "other_user"),
        ({"item_id": "stove"}, "item_not_in_list"),
        ({"time": LIST_TIME + 31 * DAY}, "expired"),
    ],
)
def test_compute_counts_gives_the_reason_for_an_unattributed_purchase(changes, reason):
    purchase = PURCHASE._replace(value=None, **changes)
    assert count(purchase, user_id=purchase.user_id) == {
        CounterKey(reason, purchase.time // DAY): 1
    }


@pytest.mark.parametrize(
    ("purchase_time", "expected"),
    [(LIST_TIME - 1, 0), (LIST_TIME, 1), (LIST_DAY * DAY, 1), (LIST_DAY * DAY - SECOND, 0)],
)
def test_compute_counts_gives_an_arm_only_purchases_since_the_first_list(purchase_time, expected):
    purchase = PURCHASE._replace(time=purchase_time, recommendation_id=None)
    refund = Event("ada", "tent", LIST_TIME + DAY, "refund")
    counts = count(purchase, refund, annotations=[encode_enrolment("7", "7a0", LIST_TIME)])

    assert counts[CounterKey("users", groups="7a0")] == 1
    for measure in ("converted_users", "purchases", "refunds"):
        assert counts[CounterKey(measure, groups="7a0")] == expected
