import random
from collections import defaultdict
from itertools import chain

import pytest

from nextitem.errors import UserError
from nextitem.model.data.events import Event, EventStatus, classify_events, combine_order_lines
from nextitem.model.data.roles import EventRole, EventTypeMapping
from nextitem.times import SECOND, UNTIMED

ONLINE_RETAIL = """\
InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID,Country
1,85123A,HOLDER,6,2010-12-01 08:26:00,2.55,17850.0,France
1,85123A,HOLDER,2,2010-12-01 08:26:00,2.55,17850.0,France
2,71053,LANTERN,6,2010-12-02 09:00:00,3.39,,France
C3,85123A,HOLDER,(2),2010-12-03 09:00:00,2.55,17850.0,France
5,71053,"LANTERN, RED",1,2010-12-04 09:00:00,3.39,12583.0,France
"""


def test_ids_stay_as_written(read_events):
    ids = ["007", "7", "NA", "null", "7.0", "1e3", " 7", "'=A", "é" * 256]
    events = read_events("user,item\n" + "".join(f"u,{item}\n" for item in ids))
    assert [event.item_id for event in events] == ids


@pytest.mark.parametrize("point", [".", ","])
def test_a_whole_column_of_floats_means_integers(read_times, point):
    text = "user;item\n17850.0;1.0\n;2\n10.0;1.5\n".replace(".", point)
    assert read_times(text) == [("10", f"1{point}5", UNTIMED), ("17850", f"1{point}0", UNTIMED)]


def test_summary_lists_every_column_and_three_events(read_summary, tmp_path):
    assert read_summary(ONLINE_RETAIL).splitlines() == [
        f"Read {tmp_path / 'file.csv'} as UCI Online Retail",
        "  used       user = CustomerID, item = StockCode, time = InvoiceDate, "
        "order_id = InvoiceNo, quantity = Quantity, price = UnitPrice",
        "  unread     Description, Country",
        "  rows       5",
        "  skipped    1 added to an earlier line of their order, 1 with no user",
        "  events     3",
        "  users      2",
        "  items      2",
        "  time span  2010-12-01T08:26:00Z to 2010-12-04T09:00:00Z",
        "  type       purchase: purchase, 2",
        "  type       refund: refund, 1",
        "  value      purchase: 23.79",
        "  value      refund: 5.10",
        '  example    {"user_id":"12583","item_id":"71053","time":"2010-12-04T09:00:00Z",'
        '"type":"purchase","value":3.39,"order_id":"5","quantity":1.0}',
        '  example    {"user_id":"17850","item_id":"85123A","time":"2010-12-01T08:26:00Z",'
        '"type":"purchase","value":20.4,"order_id":"1","quantity":8.0}',
        '  example    {"user_id":"17850","item_id":"85123A","time":"2010-12-03T09:00:00Z",'
        '"type":"refund","event_id":"refund:C3","value":5.1,"quantity":2.0}',
        "  note       times are ISO dates, UTC unless stated",
    ]


def test_untimed_files_are_one_log_and_a_copy_adds_nothing(read_events):
    first, second = "user,item\nu,a\nu,b\n", "user,item\nu,a\nu,c\n"
    assert [event.item_id for event in read_events(first, second, first)] == list("abac")


def test_time_column_none_keeps_row_order(read_times):
    events = read_times("user,item,time\nu,b,9\nu,a,1\n", time_column="none")
    assert events == [("u", "b", UNTIMED), ("u", "a", UNTIMED)]


def test_build_log_leaves_out_passive_events(open_inputs):
    text = "user,item,type,time\nzoe,b,view,1\nzoe,a,,2\nzoe,b, Dislike ,3\n"
    with open_inputs(text + "bob,shown,IMPRESSION,4\namy,c,buy,6\namy,b,view,5\n") as inputs:
        log = inputs.events.build_log(50).select_positive()
    assert log.item_ids == ["a", "b", "c"]
    assert log.offsets.tolist() == [0, 2, 3]
    assert log.items.tolist() == [1, 2, 0]
    assert (log.times // SECOND).tolist() == [5, 6, 2]


def test_only_wholly_returned_purchases_leave_the_logs_positive_events(open_inputs):
    rows = "u,a,buy,1,o1,2\nu,b,buy,1,o1,2\nu,a,refund,2,o1,1\nu,b,refund,2,o1,2\n"
    rows += "u,c,buy,3,o2,1\nu,,refund,4,o2,\n"
    with open_inputs(f"user,item,type,time,order_id,quantity\n{rows}") as inputs:
        assert inputs.events.build_log(50).select_positive().item_ids == ["a"]


@pytest.mark.parametrize("seed", range(4))
def test_order_and_duplicates_equal_the_stores_identity_rule(open_inputs, seed):
    generator, mapping = random.Random(seed), EventTypeMapping()
    texts, expected = [], defaultdict(list)
    for _ in range(1 + seed % 3):
        lines, events = ["user,item,time,type,event_id,order_id,quantity,value"], []
        for _ in range(400):
            user, item = generator.choice(["1", "10", "2", "é"]), generator.choice("abcdef")
            second = generator.choice([None, 1, 2, 3])
            # Rows with and without an id that could match each other are left to the store.
            event_type = generator.choice([None, "cart", "Cart", "like", "buy"])
            event_id = f"e{generator.randrange(20)}" if event_type == "like" else None
            order = f"o{generator.randrange(9)}", generator.randint(1, 3), generator.randint(1, 9)
            order_id, quantity, value = order if event_type == "buy" else (None, None, None)
            cells = user, item, second, event_type, event_id, order_id, quantity, value
            lines.append(",".join(str(cell or "") for cell in cells))
            time = second * SECOND if second else UNTIMED
            events.append(
                Event(
                    user, item, time, event_type, event_id, None, value, False, order_id, quantity
                )
            )
        texts.append("\n".join(lines))
        for event in combine_order_lines(events, mapping):
            expected[event.user_id].append(event)
    accepted = [
        event
        for events in expected.values()
        for event, status in zip(events, classify_events([], events, mapping), strict=True)
        if status is EventStatus.ACCEPTED
    ]
    accepted.sort(key=lambda event: (event.user_id, event.time))
    with open_inputs(*texts) as inputs:
        for size in (1, 200, 10_000):
            assert list(chain.from_iterable(inputs.events.iterate_chunks(size))) == accepted


def test_three_items_with_one_event_id_are_three_events(read_events):
    assert len(read_events("user,item,event_id\nu,a,e\nu,b,e\nu,c,e\nu,c,e\n")) == 3


def test_lines_of_one_order_add_up_within_a_file_only(read_events):
    header = "order_id,customer_id,order_status,order_date,product_id,price,quantity,currency\n"
    line = "o1,c1,delivered,2026-03-01 10:00:00,pa,59.90,1,eur\n"
    other = "o2,c1,delivered,2026-03-05 10:00:00,pb,20.00,2,eur\n"
    events = read_events(header + line * 2, header + line * 2 + other, event_type="purchase")
    assert [(e.order_id, e.value, e.quantity, e.currency) for e in events] == [
        ("o1", 119.8, 2, "EUR"),
        ("o2", 40, 2, "EUR"),
    ]


def test_an_order_that_a_file_lists_twice_is_not_doubled(read_events):
    lines = [{"sku": "a", "price": 10}, {"sku": "a", "price": 10}]
    order = {"user": "u", "type": "purchase", "order_id": 1, "lines": lines}
    assert [(event.value, event.quantity) for event in read_events([order, order])] == [(20, 2)]


def test_reversed_orders_become_refunds_and_drafts_are_skipped(read_events):
    statuses = ["Completed", "wc-cancelled", "Refunded", "checkout-draft", "partially_refunded"]
    rows = "".join(f"o{n},{n},a,{status}\n" for n, status in enumerate(statuses))
    events = read_events(f"order_id,user,item,status\n{rows}", event_type="purchase")
    assert [(event.order_id, event.type) for event in events] == [
        ("o0", "purchase"),
        ("o1", "refund"),
        ("o2", "refund"),
        ("o4", "purchase"),
    ]


def test_only_purchases_and_refunds_keep_order_fields(read_events):
    rows = "u,a,view,5,1,USD\nu,a,buy,5,2,USD\nu,a,view,5,-1,USD\nu,b,buy,5,0,USD\n"
    view, purchase = read_events(f"user,item,type,price,quantity,currency\n{rows}")
    assert view == Event("u", "a", UNTIMED, "view")
    assert (purchase.value, purchase.quantity, purchase.currency) == (10, 2, "USD")


def test_a_visitors_events_go_to_the_user_that_it_logs_in_as(read_events):
    rows = "late,,d1,4\nfirst,,d1,1\n,u7,d1,2\nstranger,,d2,1\n"
    events = read_events(f"item,user_id,anonymous_id,timestamp\n{rows}")
    assert [(*event[:2], event.anonymous) for event in events] == [
        ("d2", "stranger", True),
        ("u7", "first", False),
        ("u7", "late", False),
    ]


@pytest.mark.parametrize(
    ("ratings", "options", "dislike_count"),
    [
        ("0.5 2 2.5 5", {}, 2),
        ("1 4 5 10", {}, 2),
        ("1 4 5", {"rating_scale": 10}, 2),
        ("-1 1 1", {}, 1),
        ("0 1", {}, 1),
        ("1 " * 50, {}, 0),
        ("0 0 0 5", {}, 0),  # not rated
        ("1 2 5", {"rating_column": "none"}, 0),
        ("PG R G", {}, 0),
    ],
)
def test_a_rating_at_or_below_two_fifths_of_its_scale_is_a_dislike(
    read_events, ratings, options, dislike_count
):
    rows = [f"u,{item:02},{rating}\n" for item, rating in enumerate(ratings.split())]
    types = [event.type for event in read_events("user,item,rating\n" + "".join(rows), **options)]
    assert types == ["dislike"] * dislike_count + [None] * (len(rows) - dislike_count)


def test_minus_one_on_a_scale_of_ten_is_no_rating(read_events):
    events = read_events("user,item,rating\nu,a,-1\nu,b,3\nu,c,9\n")
    assert [event.type for event in events] == [None, "dislike", None]


def test_only_rows_of_a_rating_type_are_rated(read_events):
    events = read_events("user,item,type,rating\nu,a,rating,1\nu,b,watch,1\nu,c,rating,5\n")
    assert [event.type for event in events] == ["dislike", "watch", "rating"]


def test_only_a_higher_rating_after_a_dislike_is_a_like(read_events):
    events = read_events("user,item,rating,ts\nu,a,5,2\nu,a,1,1\nu,b,5,3\nu,b,1,4\n")
    assert [event.type for event in events] == ["dislike", "like", None, "dislike"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["12.5", "$1,234.50", "1.234,50", "12,5", "EUR 3", "", "NaN"],
            [12.5, 1234.5, 1234.5, 12.5, 3, None, None],
        ),
        (["-2", "(2)", "2-", "\u22122", "1'234.50"], [-2, -2, -2, -2, 1234.5]),
        (["1.234", "12,50 €", "1 234,5", "0,125"], [1234, 12.5, 1234.5, 0.125]),
        (["1,234", "12.50", "1.234"], [1234, 12.5, 1.234]),
    ],
)
def test_values_are_read_by_their_columns_decimal_mark(read_events, cells, expected):
    rows = "".join(f'u,{item},"{cell}"\n' for item, cell in enumerate(cells))
    events = read_events(f"user,item,revenue\n{rows}", event_type="view")
    assert [event.value for event in events] == expected


def test_a_currency_code_in_a_value_is_its_currency(read_events):
    events = read_events("user,item,type,value\nu,a,buy,3000 JPY\nu,b,buy,USD 20.00\n")
    assert [(event.value, event.currency) for event in events] == [(3000, "JPY"), (20, "USD")]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("value", '"1,234"', "the value or price is not clearly a number"),
        ("price", "9 or 10", "the value or price is not clearly a number"),
        ("quantity", "2 boxes", "the quantity is not clearly a number"),
        ("currency", "€", "the currency is not a code"),
        ("order_id", "x" * 257, "the order_id is longer than 256"),
    ],
    ids=range(5),
)
def test_an_invalid_cell_of_a_purchase_is_refused_by_its_line(read_events, column, cell, message):
    with pytest.raises(UserError, match=f"line 3: {message}"):
        read_events(f"user,item,type,{column}\nu,a,buy,\nu,b,buy,{cell}\n")


def test_summary_gives_each_type_its_role_and_marks_a_rare_unknown_one(read_summary):
    rows = "".join(f"u,{n},view_item_list\n" for n in range(30)) + "u,d,wish\nu,e,conversion\n"
    mapping = EventTypeMapping(added={"wish": EventRole.LIKE})
    lines = read_summary(f"user,item,type\n{rows}", mapping=mapping).splitlines()
    assert [line.split(maxsplit=1)[1] for line in lines if line.startswith("  type")] == [
        "view_item_list: passive, 30",
        "conversion: unknown, read as a view, 1",
        "wish: like, 1",
    ]


def test_types_that_differ_only_in_case_are_duplicates(read_events):
    text = "user,item,type,ts\nu,a,View,1\nu,a,view,1\nu,a,Straße,1\nu,a,STRASSE,1\n"
    assert [event.type for event in read_events(text, accept_unread=True)] == ["View", "Straße"]


@pytest.mark.parametrize(
    ("placeholder", "row_count"),
    [("\\N", 1), ("NULL", 1), ("undefined", 1), ("Guest", 1), ("0", 100)],
)
def test_placeholder_users_are_skipped(read_events, placeholder, row_count):
    text = "user,item\nann,a\nann,b\nbob,a\n" + f"{placeholder},a\n" * row_count
    assert [event.user_id for event in read_events(text)] == ["ann", "ann", "bob"]


def test_a_null_event_id_makes_no_duplicates(read_events):
    assert len(read_events("user,item,event_id\nu,a,NULL\nu,a,NULL\nu,a,\\N\nu,a,\\N\n")) == 4


def test_a_query_that_exceeds_the_first_memory_limit_gets_more(monkeypatch, read_times):
    monkeypatch.setattr("nextitem.importers.event_rows.SHORT_LOG_MEMORY_LIMIT", "4MB")
    assert read_times("user,item\nu,a\n") == [("u", "a", UNTIMED)]
