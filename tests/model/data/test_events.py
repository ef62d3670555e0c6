import pytest

from nextitem.model.data.events import Event, classify_events, combine_order_lines, parse_currency
from nextitem.model.data.roles import EventTypeMapping
from nextitem.times import UNTIMED

MAPPING = EventTypeMapping()


def create_purchase(item_id="a", time=1, **fields):
    return Event("ann", item_id, time, **{"type": "purchase"} | fields)


def classify(stored, new):
    return " ".join(status.name.lower() for status in classify_events(stored, new, MAPPING))


def test_one_event_id_on_three_items_is_three_events():
    events = [Event("ann", item_id, event_id="e") for item_id in "abca"]

    assert classify([], events) == "accepted accepted accepted duplicate"


def test_an_order_line_is_a_duplicate_whatever_its_time_event_id_or_type_name():
    stored = [create_purchase(order_id="o", value=10, event_id="e")]
    copy = create_purchase(time=99, order_id="o", value=10, quantity=1, type="Order Completed")

    assert classify(stored, [copy, copy._replace(order_id="p")]) == "duplicate accepted"


@pytest.mark.parametrize("change", [{"value": 20}, {"quantity": 3}, {"currency": "EUR"}])
def test_an_order_line_with_another_total_is_a_conflict(change):
    line = create_purchase(order_id="o", value=10, quantity=2, currency="USD")

    assert classify([line], [line._replace(**change)]) == "conflict"


@pytest.mark.parametrize("identity", [{"time": 1}, {"time": 9, "event_id": "e"}])
def test_a_purchase_with_no_order_id_matches_the_line_of_one_order(identity):
    stored = [create_purchase(event_id="e")]
    lines = [create_purchase(order_id=order_id, **identity) for order_id in "oop"]

    assert classify(stored, lines) == "duplicate duplicate accepted"


def test_refunds_of_different_orders_at_one_time_are_different_events():
    refunds = [
        Event("ann", item, 1, "refund", order_id=order) for item in ("", "a") for order in "op"
    ]

    assert classify([], refunds) == "accepted accepted accepted accepted"
    assert classify(refunds, refunds) == "duplicate duplicate duplicate duplicate"


def test_each_stored_untimed_row_matches_one_new_row():
    row = Event("ann", "a", UNTIMED)

    assert classify([row], [row] * 3) == "duplicate accepted accepted"


def test_combine_order_lines_adds_only_purchases_of_one_order_item_and_currency():
    first = create_purchase(order_id="o", value=0.1, currency="USD")
    others = [
        first._replace(currency="JPY"),
        first._replace(order_id="p"),
        first._replace(user_id="bob"),
        *[first._replace(type="refund"), first._replace(order_id=None)] * 2,
    ]
    second = first._replace(time=2, value=0.2, quantity=2, recommendation_id="r")

    assert combine_order_lines([first, *others, second], MAPPING) == [
        first._replace(value=0.3, quantity=3, recommendation_id="r"),
        *others,
    ]


def test_parse_currency_accepts_only_three_letters():
    assert parse_currency("usd") == "USD"
    with pytest.raises(ValueError, match="ISO 4217"):
        parse_currency("$")
