"""An archive of Segment's messages reads as the same messages do when they are posted."""

import random
from contextlib import suppress

import pytest

from nextitem import segment
from nextitem.model.data.roles import EventTypeMapping
from nextitem.times import UNTIMED

EMPTY = [None, "", "null", "undefined"]
INVALID_IDS = [1.5, True, {"a": 1}, ["a"], "x" * 257]
NUMBERS = [None, 2, 1.1, "3", "abc", "nan", True, -4, [1], 0]
TIMES = [None, "", 0, "2025-03-01T10:00:00.123Z", "2025-03-01T12:00:00+02:00", 1740823200]
TIMES += [1740823200123, "soon", "2999-01-01T00:00:00Z"]


def generate_message(generator, n):
    def sample_fields(keys, values, share=0.5):
        return {key: generator.choice(values) for key in keys if generator.random() < share}

    def generate_product(invalid_ids=()):
        ids = [*EMPTY, *invalid_ids, "a", "b", 'é"\\', 7, "007", "y" * 256]
        numbers = sample_fields(segment.VALUE_KEYS, NUMBERS, 0.15) | sample_fields(
            ["price", "quantity"], NUMBERS, 0.8
        )
        recommendation = sample_fields(segment.RECOMMENDATION_KEYS, [None, "r1", "r2"], 0.2)
        return sample_fields(segment.LISTED_ITEM_KEYS, ids, 0.3) | numbers | recommendation

    lines = [
        generator.choice([generate_product(), generate_product(), None, "a"])
        for _ in range(generator.randrange(4))
    ]
    properties = generate_product(INVALID_IDS[:2]) | sample_fields(
        segment.PRODUCT_LIST_KEYS, [lines, lines, {"sku": "z"}], 0.3
    )
    return {
        **sample_fields(["type"], ["track"] * 5 + ["page", "screen", "group", None], 0.9),
        **sample_fields(
            ["event"], ["Order Completed"] * 4 + ["Product Viewed", " x", 5, None, []], 0.95
        ),
        **sample_fields(
            segment.USER_KEYS, [*EMPTY, generator.choice(INVALID_IDS), f"u{n}", f"u{n}", n]
        ),
        **sample_fields(segment.ANONYMOUS_KEYS, [*EMPTY, f"a{n}", f"a{n}"]),
        **sample_fields(segment.TIME_KEYS, TIMES),
        "messageId": generator.choice([f"m{n}", f"{n}".ljust(256, "m")]),
        "properties": generator.choice([properties] * 9 + [None, "text"]),
    }


@pytest.mark.parametrize("seed", range(2))
def test_an_archive_gives_the_events_of_the_same_messages_when_posted(read_events, seed):
    generator = random.Random(seed)
    messages = [generate_message(generator, n) for n in range(1500)]
    expected = []
    for message in messages:
        with suppress(ValueError):
            events = segment.extract_events(message, EventTypeMapping())
            expected += [event._replace(time=event.time or UNTIMED) for event in events]
    assert len(expected) > 150
    assert read_events(messages, accept_unread=True) == sorted(expected, key=lambda e: e.user_id)


def build_view(item, **ids):
    return {"type": "track", "event": "Product Viewed", "properties": {"sku": item}, **ids}


def test_logins_join_anonymous_events_to_their_user(read_events):
    archive = [
        build_view("a", anonymousId="tablet"),
        {"type": "identify", "anonymousId": "tablet", "userId": "ann"},
        build_view("b", anonymousId="tablet"),
        {"type": "alias", "previousId": "tablet", "userId": "bob"},
        build_view("c", anonymousId="tablet"),
        build_view("d", anonymousId="phone"),
        build_view("e", userId="cy"),
        {"type": "alias", "previousId": "cy", "userId": "thief"},
    ]
    assert [(*event[:2], event.anonymous) for event in read_events(archive)] == [
        ("ann", "a", False),
        ("bob", "b", False),
        ("bob", "c", False),
        ("cy", "e", False),
        ("phone", "d", True),
    ]


def test_a_retried_order_is_stored_once_and_a_refund_may_have_no_product(read_events):
    line = {"sku": "a", "price": 20, "quantity": 2}
    order = {"type": "track", "event": "Order Completed", "userId": "u"}
    order["properties"] = {"order_id": "o1", "currency": "usd", "products": [line, line]}
    refund = order | {"event": "Order Refunded", "properties": {"order_id": "o1"}}
    events = read_events([order, order, refund])
    assert [(e.item_id, e.order_id, e.value, e.quantity, e.currency) for e in events] == [
        ("a", "o1", 80, 4, "USD"),
        ("", "o1", None, None, None),
    ]


def test_a_product_with_two_ids_is_named_by_the_item_files(read_events):
    view = build_view("KET-1", userId="u")
    view["properties"]["product_id"] = "17"
    assert read_events([view], items="sku,title\nKET-1,Kettle\n")[0].item_id == "KET-1"


def test_options_reach_other_properties(read_types):
    row = {"type": "track", "event": "Watch", "userId": None, "anonymousId": "a"}
    rows = [row | {"messageId": "m", "properties": {"slug": "intro"}}]
    assert read_types(rows, item_column="properties.slug") == [("a", "intro", "Watch", None)]
