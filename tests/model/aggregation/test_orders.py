import numpy as np
import pytest

from nextitem.model.aggregation.orders import align_order_times, match_refunds
from nextitem.model.data.events import Event
from nextitem.model.data.roles import EventTypeMapping
from nextitem.times import DAY, SECOND, UNTIMED

FIVE_UNITS = Event("ann", "a", DAY, "purchase", value=100, order_id="o", quantity=5, currency="USD")
OTHER_LINE = Event("ann", "b", DAY, "purchase", value=60, order_id="o")


def create_refund(item_id="a", time=2 * DAY, **fields):
    return Event("ann", item_id, time, "refund", **fields)


def get_balances(*events):
    """Each purchase's remaining value, and whether it is returned."""
    lines = match_refunds(sorted(events, key=lambda event: event.time), EventTypeMapping())
    return [
        (line.purchase.value - sum(refund.amount for refund in line.refunds), line.is_returned)
        for line in lines
    ]


@pytest.mark.parametrize("order_id", ["o", None])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (0, True)),
        ({"quantity": 1}, (80, False)),
        ({"quantity": 1, "value": 20}, (80, False)),
        ({"value": -30}, (70, False)),
        ({"value": 0, "quantity": 1}, (80, False)),
        ({"quantity": 9}, (0, True)),
        ({"value": 500}, (0, True)),
        ({"value": 3000, "currency": "JPY", "quantity": 1}, (80, False)),
    ],
)
def test_a_refund_is_partial_or_whole_and_never_exceeds_its_line(order_id, fields, expected):
    assert get_balances(FIVE_UNITS, create_refund(order_id=order_id, **fields)) == [expected]


@pytest.mark.parametrize(
    ("value", "expected"), [(None, [(0, True), (0, True)]), (40, [(75, False), (45, False)])]
)
def test_a_refund_with_no_item_applies_to_every_line_of_its_order(value, expected):
    other_order = OTHER_LINE._replace(order_id="p")
    refund = create_refund("", time=0, order_id="o", value=value)

    assert get_balances(FIVE_UNITS, OTHER_LINE, other_order, refund) == [*expected, (60, False)]


def test_a_refund_with_no_order_applies_to_the_latest_earlier_purchase():
    purchases = [FIVE_UNITS._replace(time=day * DAY, order_id=str(day)) for day in (1, 2, 4)]

    assert get_balances(*purchases, create_refund(time=3 * DAY)) == [
        *((100, False), (0, True), (100, False))
    ]


@pytest.mark.parametrize(("lead", "expected"), [(5 * SECOND, (0, True)), (DAY, (100, False))])
def test_a_refund_applies_to_a_later_purchase_only_within_an_hour(lead, expected):
    assert get_balances(create_refund(time=DAY - lead), FIVE_UNITS) == [expected]


def test_a_refund_of_an_unknown_order_applies_only_to_a_purchase_with_no_order_id():
    old_purchase = FIVE_UNITS._replace(time=0, order_id=None)

    assert get_balances(old_purchase, FIVE_UNITS, create_refund(order_id="unknown")) == [
        *((0, True), (100, False))
    ]


def test_align_order_times_gives_each_order_one_time_of_its_own():
    users = np.array([0, 0, 0, 0, 0, 0, 1, 1])
    times = np.array([UNTIMED, 10, 10, 10, 15, 20, 10, 12])
    order_keys = np.array([5, 9, 7, 9, 0, 7, 7, 7])

    assert align_order_times(users, times, order_keys).tolist() == [
        *(UNTIMED, 10, 11, 10, 15, 11, 10, 10)
    ]
