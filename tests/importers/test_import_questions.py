"""A file with more than one reading is refused with its cause. A clean one asks nothing."""

import pytest

from nextitem.errors import UserError
from nextitem.importers import AmbiguousInputError

T = 1_700_000_000
PRODUCTS = "id,title,ref\n1,Lamp,A\n2,Desk,B\n"
TIMED = "user_id,item_id,timestamp"
BY_POSITION = {"user_column": "1", "item_column": "2", "time_column": "4"}
ACCEPT = {"accept_unread": True}


def build_file(names, *cells, header=TIMED):
    """A clean file of timed events, with more columns."""
    rows = (f"u{n // 2},i{n},{T + n},{cell}\n" for n, cell in enumerate(cells))
    return f"{header},{names}\n" + "".join(rows)


# The file, a pattern for its question, and options that answer it.
EVENT_QUESTIONS = {
    "unread time": (
        "user,item,began\nu,a,2024-01-31 10:00\n",
        "--time-column began +'2024",
        {"time_column": "began"},
    ),
    "unread epoch": (f"user,item,at\nu,a,{T}000\n", "--time-column at", {"time_column": "none"}),
    "unread nested time": (
        [{"user": 1, "item": 2, "log": {"t": T}}],
        "--time-column log.t",
        {"time_column": "log.t"},
    ),
    "second time": (
        build_file("client_ts", T, T),
        "(?s)--time-column timestamp.*--time-column client_ts",
        ACCEPT,
    ),
    "tied times": (
        f"user,item,created_at,viewed_at\nu,a,{T},{T}\n",
        "--time-column viewed_at",
        {"time_column": "viewed_at"},
    ),
    "duration beside a date": (
        "user,item,date,time\nu,a,2024-01-31,35\n",
        "(?s)--time-column date.*--time-column time",
        {"time_column": "date"},
    ),
    "tied users": (
        "user_id,visitor_id,item\n1,2,3\n",
        "(?s)--user-column user_id.*--user-column visitor_id",
        {"user_column": "user_id"},
    ),
    "guests' sessions": (
        "user_id,session_id,item\n1,s1,a\n,s2,b\n",
        "(?s)--user-column user_id.*--user-column session_id",
        {"user_column": "user_id"},
    ),
    "flag in Dutch": (build_file("geklikt", "WAAR", "ONWAAR"), "geklikt is unread", ACCEPT),
    "flag as a cross": (build_file("clicked", "x", ""), "clicked is unread", ACCEPT),
    "discount": (build_file("type,price,discount", "buy,10,5"), "may be a discount", ACCEPT),
    "quantity in German": (build_file("Menge", 2, 3), "--event-type", {"event_type": "view"}),
    "repeated name": (
        "user,user,item\n1,2,3\n",
        "(?s)--user-column 1.*--user-column 2",
        {"user_column": "2"},
    ),
    "second user": (
        build_file("household_key", 1, 2),
        "household_key is unread, but may be the user",
        {"user_column": "user_id"},
    ),
    "guests' e-mail": (
        "user_id,item_id,contact\n1,a,a@example.com\n,b,b@example.com\n",
        "contact is unread, but may be the user",
        ACCEPT,
    ),
    "no item": ([{"it's": "B01", "user": "U"}], "Which is the item", {"item_column": "it's"}),
    "unread types": (
        "user,item,verb\nu,a,refund\nu,b,view\n",
        "--type-column verb +'refund'",
        {"type_column": "verb"},
    ),
    "wrong types": (
        "user,item,type,verb\nu,a,shoe,buy\n",
        "--type-column verb",
        {"type_column": "verb"},
    ),
    "types by name": (build_file("Aktion", "Kauf", "Ansicht"), "Aktion is unread", ACCEPT),
    "frequent unknown type": (
        build_file("eventType", "click", "conversion"),
        r"unknown: 'conversion' \(50%\)",
        ACCEPT,
    ),
    "type codes": (build_file("behavior_type", 1, 4), "event types are unknown", ACCEPT),
    "flag": (build_file("clicked", 1, 0, 0), "clicked is unread, but may be a flag", ACCEPT),
    "flag with an odd name": (build_file("x7", "Y", "N"), "x7 is unread", ACCEPT),
    "signed label": (build_file("y", 1, -1), "y is unread", ACCEPT),
    "constant flag": (build_file("clicked", 0, 0), "clicked is unread", ACCEPT),
    "flag sorted to the end": (build_file("q", *[1] * 3000, 0), "q is unread", ACCEPT),
    "test rows": (build_file("is_test", "", "true"), "is_test is unread", ACCEPT),
    "return dates": (build_file("returned_on", "", "2024-01-31"), "returned_on is unread", ACCEPT),
    "status by name": (build_file("result_code", 200, 404), "result_code is unread", ACCEPT),
    "status by value": (
        build_file("s", "done", "cancelled"),
        "s is unread, but may be a status",
        ACCEPT,
    ),
    "status of typed rows": (
        build_file("type,status", "buy,paid", "buy,failed"),
        "status is unread",
        ACCEPT,
    ),
    "score": (build_file("score", 1, 5, 3), "--rating-column score", {"rating_column": "score"}),
    "amount": (
        build_file("type,amount", "buy,9.50"),
        "--value-column amount",
        {"value_column": "amount"},
    ),
    "units": (build_file("type,units", "buy,2", "buy,-1"), "units is unread", ACCEPT),
    "order id": (build_file("type,ti_orderid", "buy,o1"), "may be the order's id", ACCEPT),
    "amount beside a price": (build_file("type,price,amount", "buy,5,2"), "the quantity", ACCEPT),
    "opposites": (build_file("swipe", "left", "right"), "swipe is unread", ACCEPT),
    "status with a success": (build_file("state", "complete", "holded"), "a status", ACCEPT),
    "counts with zeros": (build_file("clicks", 0, 2, 7), "clicks is unread", ACCEPT),
    "date in parts": ("user,item,year,month\nu,a,2026,3\n", "year is unread", ACCEPT),
    "zone": ("user,item,time,tz\nu,a,2024-01-31 10:00,JST\n", "tz is", {"timezone": "Asia/Tokyo"}),
    "nested user": ([{"visitor": 1, "item": 2, "info": {"userId": 3}}], "info.userId", ACCEPT),
    "load time": (
        f"user,item,time,updated_at\nu,a,{T},{T - 9}\nu,b,{T},{T - 5}\n",
        "which column is the time",
        {"time_column": "updated_at"},
    ),
    "step": (
        "user,item,date,step\nu,a,2024-01-31,20\nu,b,2024-01-31,10\n",
        "step is unread, but may be the order",
        ACCEPT,
    ),
    "counter": ("user,item,k\nu,a,2\nu,b,1\nv,a,1\n", "--time-column k", {"time_column": "k"}),
    "time of day": (
        "user,item,date,uhr\nu,a,2024-01-31,10:30\n",
        "uhr is unread",
        {"time_column": "uhr"},
    ),
    "orders": (build_file("order_id", 1, 2), "--event-type purchase", {"event_type": "purchase"}),
    "order date": (
        "user,item,order_date\nu,a,2024-01-31\n",
        "--event-type purchase",
        {"event_type": "view"},
    ),
    "unknown order status": (
        build_file("order_id,status", "1,offen"),
        "statuses that may not be sales",
        ACCEPT | {"event_type": "buy"},
    ),
    "order total on each line": (
        "user,item,type,order_id,value\n"
        + "".join(f"u,{i},buy,{n},{n}5\n" for n in "123" for i in "ab"),
        "value is the same on every line",
        {"value_column": "value"},
    ),
    "mixed currencies": (build_file("type,value", "buy,$5", "buy,€5"), "mixes currencies", ACCEPT),
    "lists of items": ("user,item\nu,N1 N2 N3\nv,N2 N4\n", "seems to hold lists", ACCEPT),
    "one event for each user": (
        "uid,visitor_name,item\n" + "".join(f"{n},v{n % 9},a{n % 7}\n" for n in range(1000)),
        "(?s)uid gives each of 1,000 users a single event.*--user-column visitor_name",
        {"user_column": "visitor_name"},
    ),
    "line ids as items": (
        "user,item_id,article_ref\n" + "".join(f"{n % 9},{n},a{n % 7}\n" for n in range(1000)),
        "--item-column article_ref",
        {"item_column": "article_ref"},
    ),
    "ids that a spreadsheet rounded": (
        "user,item\nu,4.00638E+12\n",
        "lost digits",
        {"item_column": "item"},
    ),
    "counts as ratings": (
        "user,item,rating\nu,a,1\nu,b,350\n",
        "no usual scale",
        {"rating_column": "none"},
    ),
    "a lone low rating": ("user,item,rating\nu,a,1\n", "--rating-scale", {"rating_scale": 5}),
    "a typo among ratings": (
        "user,item,rating\n" + "".join(f"u,{n},{n % 5 + 1}\n" for n in range(60)) + "u,x,44\n",
        "most would be dislikes",
        {"rating_scale": 5},
    ),
}

CLEAN_COLUMNS = {
    "country,description": ['France,"Mug, red"', "Spain,Test"],
    "session_id,url,name": ["s1,/mug,Mug", "s2,/pan,Pan"],
    "country,language": ["NO,no", "SI,no"],
    "state,city,zip": ["CA,Fresno,93650", "NY,Albany,12207"],
    "gender,age,is_member": ["F,31,1", "M,45,0"],
    "device,browser,user_agent": ["mobile,Safari,Mozilla/5.0", "desktop,Edge,Mozilla/5.0"],
    "price,brand,product_type,color": ["9.50,Reed,shoe,red", "12,Oak,hat,blue"],
    "version,phone,seconds,store_id": ["1.2.10,1555123456,35,1", "1.2.11,1555123457,12,0"],
    "date,birth_date,updated_at": [f"2023-11-14,1990-02-01,{T}"] * 2,
    "email,user_session,device_id": ["a@example.com,s1,d1", "b@example.com,s2,d2"],
    "position,page,is_deleted": ["2,1,false", "1,0,false"],
    "channel,event_source,avg_rating": ["email,web,4.5", "search,app,3.1"],
}


@pytest.mark.parametrize("name", EVENT_QUESTIONS)
def test_an_ambiguous_file_is_refused_until_an_option_answers(read_events, name):
    content, pattern, options = EVENT_QUESTIONS[name]
    with pytest.raises(AmbiguousInputError, match=pattern) as error:
        read_events(content)
    assert "nextitem import" not in str(error.value)
    assert read_events(content, **options)


@pytest.mark.parametrize("names", CLEAN_COLUMNS)
def test_ordinary_extra_columns_raise_no_question(read_summary, names):
    summary = read_summary(build_file(names, *CLEAN_COLUMNS[names]))
    assert "events     2" in summary
    assert all(name in summary for name in names.split(","))


@pytest.mark.parametrize("order_id", ["o1", "0"])
def test_an_orders_later_lines_inherit_its_first_lines_user_and_time(read_times, order_id):
    text = f"order_id,user_id,timestamp,sku\n{order_id},u,{T},a\n{order_id},,,b\no2,,{T},c\n"
    expected = [("u", item, T * 10**6) for item in ("ab" if order_id == "o1" else "a")]
    assert read_times(text, event_type="purchase") == expected


@pytest.mark.parametrize("text", ["user;item;value\nu;a;1.249\n", "user,item,value\nu,a,1.249 €\n"])
def test_a_point_that_may_separate_thousands_is_refused(read_types, text):
    with pytest.raises(UserError, match="line 2: the value or price is not clearly a number"):
        read_types(text, event_type="buy")
    assert read_types("user,item,value\nu,a,1.249\n", event_type="buy")[0][3] == 1.249


def test_a_counter_that_agrees_with_row_order_raises_no_question(read_events):
    assert len(read_events("index,user,item,price\n0,u,a,30\n1,u,b,10\n2,v,a,30\n")) == 3


def test_every_time_column_is_shown_with_samples_beside_the_other_questions(read_events):
    names = ["etl_tstamp", "collector_tstamp", "derived_tstamp"]
    text = f"{','.join(names)},user_id,ti_sku\n" + "".join(f"2026-03-0{n} 01:00," for n in "123")
    with pytest.raises(AmbiguousInputError) as error:
        read_events(text + "c1,KET-1\n")
    lines = [line.split(maxsplit=2) for line in str(error.value).splitlines()]
    assert ["--item-column", "ti_sku", "'KET-1'"] in lines
    for day, name in enumerate(names, 1):
        assert ["--time-column", name, f"'2026-03-0{day} 01:00'"] in lines


def test_a_headerless_file_offers_every_column_for_each_role(read_events):
    text = f"1::0054890::9::{T}\n2::1408101::10::{T}\n"
    with pytest.raises(AmbiguousInputError) as error:
        read_events(text)
    for role in ("user", "item"):
        assert all(f"--{role}-column {position} " in str(error.value) for position in "1234")
    with pytest.raises(AmbiguousInputError, match=r"--rating-column 3 +'9', '10'"):
        read_events(text, **BY_POSITION)
    assert len(read_events(text, rating_column="none", **BY_POSITION)) == 2


@pytest.mark.parametrize("cell", ["[{'item_id': 'a'}]", "('a', 'b')", "WrappedArray(a, b)"])
def test_printed_objects_are_not_ids(read_events, cell):
    with pytest.raises(UserError, match=r"Python or Scala prints|has a list or an object"):
        read_events(f'user,item\nu,"{cell}"\n')


def test_events_and_items_with_few_shared_ids_are_refused(read_events):
    with pytest.raises(AmbiguousInputError, match=r"(?s)few ids.*--item-column variant"):
        read_events("user,item,variant\nu,x,1\nu,y,2\n", items=PRODUCTS)
    with pytest.raises(AmbiguousInputError, match="few ids"):
        read_events("user,item\nu,A\n", items=PRODUCTS, id_column="id")
