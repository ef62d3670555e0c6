import copy
import math
import random

import pytest

from nextitem import segment
from nextitem.limits import MAX_ID_LENGTH
from nextitem.model.data.roles import EventTypeMapping
from nextitem.times import DAY, SECOND, parse_timestamp

MAPPING = EventTypeMapping()
ORDER_TIME = parse_timestamp("2026-03-01T12:00:00Z")
ORDER = {
    "type": "track",
    "event": "Order Completed",
    "userId": "ada",
    "anonymousId": "guest",
    "messageId": "m",
    "timestamp": "2026-03-01T12:00:00Z",
    "properties": {
        "order_id": 17,
        "currency": "eur",
        "recommendation_id": "of-order",
        "products": [
            {"product_id": "a", "sku": "a-red", "price": 2, "quantity": 3},
            {"name": "Gift wrap"},
            {"id": 7, "price": "unknown", "recommendation_id": "of-line"},
            {"product_id": "a", "price": 9, "revenue": 5},
        ],
    },
}


def extract_track_events(name, properties, **options):
    message = {**ORDER, "event": name, "properties": properties}
    return segment.extract_events(message, MAPPING, **options)


def test_extract_events_gives_one_event_per_item_of_an_order():
    events = segment.extract_events(ORDER, MAPPING)
    assert [(e.item_id, e.event_id, e.value, e.quantity, e.recommendation_id) for e in events] == [
        ("a", "m:0", 11, 4, "of-order"),
        ("7", "m:2", None, None, "of-line"),
    ]
    assert {(e.user_id, e.time, e.anonymous, e.order_id, e.currency) for e in events} == {
        ("ada", ORDER_TIME, False, "17", "EUR")
    }


@pytest.mark.parametrize("name", ["Cart Viewed", "Checkout Started", "Product List Viewed"])
def test_extract_events_keeps_order_fields_only_for_purchases_and_refunds(name):
    events = extract_track_events(name, ORDER["properties"])
    assert [(e.value, e.order_id, e.currency) for e in events] == [(None, None, None)] * 3


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"order_id": "17"}, [("", None, None)]),
        ({"order_id": "17", "total": 20, "products": []}, [("", 20, None)]),
        ({"order_id": "17", "products": [{"sku": "a", "quantity": 1}]}, [("a", None, 1)]),
        ({"order_id": "17", "sku": "a", "price": 20, "quantity": -2}, [("a", 40, 2)]),
        ({"order_id": "17", "products": [{"name": "no id"}]}, []),
        ({"total": 20}, []),
    ],
)
def test_extract_events_refunds_a_whole_order_only_if_no_product_is_listed(properties, expected):
    events = extract_track_events("Order Refunded", properties)
    assert [(e.item_id, e.value, e.quantity) for e in events] == expected


@pytest.mark.parametrize(
    ("name", "rating", "expected_type"),
    [
        ("Product Reviewed", "1", "dislike"),
        ("product_reviewed", 2, "dislike"),
        ("Product Reviewed", 3, "Product Reviewed"),
        ("Product Reviewed", None, "Product Reviewed"),
        ("Product Viewed", 1, "Product Viewed"),
    ],
)
def test_extract_events_turns_a_low_review_into_a_dislike(name, rating, expected_type):
    [event] = extract_track_events(name, {"product_id": "a", "rating": rating})
    assert event.type == expected_type


@pytest.mark.parametrize(
    ("catalogue", "expected_id"), [({"a-red"}, "a-red"), ({"a", "a-red"}, "a"), (set(), "a")]
)
def test_extract_events_selects_the_id_that_the_catalogue_has(catalogue, expected_id):
    properties = {"product_id": "a", "item_id": {}, "sku": "a-red"}
    [event] = extract_track_events("Product Viewed", properties, has_item=catalogue.__contains__)
    assert event.item_id == expected_id


@pytest.mark.parametrize(
    ("delay", "expected_offset"), [(3 * SECOND, 0), (9 * DAY, 9 * DAY), (-DAY, -DAY)]
)
def test_compute_clock_offset_ignores_network_latency(delay, expected_offset):
    assert segment.compute_clock_offset(ORDER["timestamp"], ORDER_TIME + delay) == expected_offset


def test_extract_events_does_not_correct_a_forwarded_message_again():
    forwarded = {**ORDER, "receivedAt": "2026-03-01T12:00:01Z"}
    assert segment.extract_events(ORDER, MAPPING, clock_offset=DAY)[0].time == ORDER_TIME + DAY
    assert segment.extract_events(forwarded, MAPPING, clock_offset=DAY)[0].time == ORDER_TIME


@pytest.mark.parametrize("missing_id", [None, "", "undefined"])
def test_a_missing_user_id_gives_an_anonymous_event_and_no_merge(missing_id):
    [event, *_] = segment.extract_events({**ORDER, "userId": missing_id}, MAPPING)
    assert (event.user_id, event.anonymous) == ("guest", True)
    assert segment.extract_merge({**ORDER, "type": "identify", "userId": missing_id}) is None


def test_extract_events_reads_a_pages_one_product_and_not_its_product_list():
    assert segment.extract_events({**ORDER, "type": "page"}, MAPPING) == []
    [event] = segment.extract_events({**ORDER, "type": "page", "properties": {"sku": "a"}}, MAPPING)
    assert (event.item_id, event.type) == ("a", "page")


def test_any_json_gives_storable_events_or_an_error_that_names_a_field():
    generator = random.Random(0)
    values = [None, True, 0, -1.5, 10**400, math.nan, math.inf, 1e308, "", "7", "\ud800", "x" * 256]
    values += ["x" * 257, [], [None], [[]], [{}], {}, {"a": 1}, "alias", "identify", "page"]
    values += ["Order Refunded", "Product Reviewed"]
    outcomes = set()
    for _ in range(5_000):
        message = copy.deepcopy(ORDER)
        objects = [message, message["properties"], *message["properties"]["products"]]
        for target in generator.choices(objects, k=generator.randint(1, 4)):
            key = generator.choice([*target, "previousId", "sku", "value", "rating"])
            target[key] = generator.choice(values)
        clock_offset = segment.compute_clock_offset(generator.choice(values), ORDER_TIME)
        try:
            events = segment.extract_events(message, MAPPING, "a-red".__eq__, clock_offset)
            merge = segment.extract_merge(message)
        except segment.InvalidMessageError as error:
            assert error.field.isidentifier()
            outcomes.add("error")
            continue
        outcomes.add("events" if events else "merge" if merge else "nothing")
        if not events:
            (segment.describe_missing_product(message, MAPPING) or "").encode()
        for event in events:
            texts = [event.user_id, event.item_id, event.type, event.event_id, event.order_id]
            assert all(text.encode() and len(text) <= MAX_ID_LENGTH for text in texts if text)
            assert math.isfinite(event.value or 0) and 0 < (event.quantity or 1) < math.inf
        event_ids = [event.event_id for event in events if event.event_id]
        assert len(event_ids) == len(set(event_ids))
    assert outcomes == {"error", "events", "merge", "nothing"}
