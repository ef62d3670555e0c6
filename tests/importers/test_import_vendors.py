"""Files shaped like other programs' exports, which all read with no options."""

import gzip

import duckdb
import pytest

from nextitem.errors import UserError
from nextitem.times import SECOND, UNTIMED

SHOPIFY_PRODUCTS = """\
Handle,Title,Vendor,Product Category,Type,Published,Option1 Name,Option1 Value,Variant SKU,\
Variant Inventory Tracker,Variant Inventory Qty,Variant Inventory Policy,Variant Price,Image Src,\
Cost per item,Status
tee,Tee,Reed,Apparel > Tops,,TRUE,Size,S,TEE-S,shopify,3,deny,19.00,t1.jpg,4,active
tee,,,,,,,M,TEE-M,shopify,0,deny,21.00,,4,
tee,,,,,,,L,'0042,shopify,-1,continue,23.00,,4,
tee,,,,,,,,,,,,,t2.jpg,,
card,Card,Reed,,Gifts,TRUE,Title,Default Title,,,0,deny,5.00,,,active
mug,Mug,Reed,,,TRUE,Colour,Red,MUG-R,shopify,8,deny,9.00,,,draft
mug,,,,,,,Blue,MUG-B,shopify,8,deny,9.00,,,
"""
SHOPIFY_ORDERS = """\
Name,Email,Financial Status,Paid at,Total,Created at,Lineitem quantity,Lineitem name,\
Lineitem price,Lineitem sku,Cancelled at,Id,Lineitem discount
#3,ann@example.com,refunded,,9,2025-03-03 10:00:00 +0100,1,Mug,9.00,MUG-R,,13,0
#3,ann@example.com,,,,2025-03-03 10:00:00 +0100,1,Mug,9.00,MUG-B,,,0
#2,bob@example.com,pending,,9,2025-03-02 10:00:00 +0100,1,Mug,9.00,MUG-R,2025-03-02 11:00:00,12,0
#1,ann@example.com,paid,2025-03-01 10:00:09 +0100,57,2025-03-01 10:00:00 +0100,2,Tee,19,TEE-S,,11,2
#1,,,,,,1,Tee,21.00,TEE-M,,,0
"""
WOO_PRODUCTS = """\
\ufeffID,Type,SKU,Name,Published,Visibility in catalog,In stock?,Sale price,Regular price,\
Categories,Parent,Download 1 URL
7,variable,hat,Hat,1,visible,1,,,"Clothing > Hats, Odds\\, ends",,
8,variation,hat-red,Hat - Red,1,visible,backorder,8,10,,hat,
9,variation,hat-blue,Hat - Blue,1,visible,0,,10,,id:7,
10,variable,bag,Bag,'-1,visible,1,,,Bags,,
11,variation,bag-big,Bag - Big,1,visible,1,,30,,bag,
12,simple,guide,Guide,1,hidden,1,,3,,,https://example.com/paid.pdf
"""


def index_by_id(items):
    return {item["item_id"]: item for item in items}


def get_available_ids(items):
    return {item["item_id"] for item in items if item["available"]}


def test_shopify_has_an_item_for_each_variant(read_items):
    items = read_items(SHOPIFY_PRODUCTS)
    assert list(index_by_id(items)) == ["TEE-S", "TEE-M", "0042", "card", "MUG-R", "MUG-B"]
    assert get_available_ids(items) == {"TEE-S", "0042", "card"}
    medium = index_by_id(items)["TEE-M"]
    assert (medium["title"], medium["categories"]) == ("Tee", ["Apparel", "Apparel > Tops"])
    expected = {"Handle": "tee", "Vendor": "Reed", "price": "21.00", "image": "t1.jpg"}
    assert expected.items() <= medium["attributes"].items()
    assert "Cost per item" not in medium["attributes"]
    assert index_by_id(items)["card"]["categories"] == ["Gifts"]


def test_shopifys_newer_headers_and_a_product_as_one_item(read_items):
    text = """\
Title,URL handle,Product category,Status,SKU,Option1 value,Price,Inventory quantity
Tee,tee,Tops,active,TEE-S,S,19,0
,tee,,,TEE-M,M,21,2
,tee,,,TEE-L,L,21,0
Cap,cap,Hats,active,CAP,,7,0
,cap,,,,,,
"""
    assert get_available_ids(read_items(text)) == {"TEE-M"}
    products = read_items(text, id_column="URL handle")
    assert [(item["title"], item["available"]) for item in products] == [
        ("Tee", True),
        ("Cap", False),
    ]


def test_woocommerce_variations_inherit_from_their_parent(read_items):
    items = read_items(WOO_PRODUCTS)
    assert get_available_ids(items) == {"7", "8"}
    for variation in "89":
        assert index_by_id(items)[variation]["categories"] == [
            "Clothing",
            "Clothing > Hats",
            "Odds, ends",
        ]
    assert [index_by_id(items)[n]["attributes"]["price"] for n in "89"] == ["8", "10"]
    assert "paid.pdf" not in str(items)


def test_woocommerce_order_lines_are_purchases_and_refunds(read_types, read_times):
    text = """\
order_item_id,order_id,product_id,variation_id,customer_id,date_created,product_qty,\
product_net_revenue
1,50,7,8,3,2025-03-01 10:00:00,2,16
2,51,7,8,0,2025-03-02 10:00:00,1,8
3,52,7,8,3,2025-03-03 10:00:00,-1,-8
"""
    assert read_types(text) == [("3", "7", "purchase", 16), ("3", "7", "refund", 8)]
    assert read_times(text)[0][2] == 1_740_823_200 * SECOND


def test_json_orders_with_line_items_are_purchases(read_types):
    lines = [{"id": 9, "product_id": 3, "price": "4.00", "quantity": 2}]
    order = {"customer_id": 4, "date_created": "2024-01-01T10:00:00", "line_items": lines}
    orders = [order | {"status": "completed"}, order | {"status": "failed", "customer_id": 5}]
    assert read_types(orders) == [("4", "3", "purchase", 8)]


def test_gorse_feedback_and_items_need_no_options(read_types, read_times, read_items):
    row = {"UserId": "1", "ItemId": "a", "Value": 3, "Timestamp": "0001-01-01T00:00:00Z"}
    assert read_types([row | {"FeedbackType": "dislike"}]) == [("1", "a", "dislike", None)]
    assert read_times([row | {"FeedbackType": "read"}]) == [("1", "a", UNTIMED)]
    older = "feedback_type,user_id,item_id,time_stamp\nstar,1,a,2021-03-01 10:00:00 +0000 UTC\n"
    assert read_types(older) == [("1", "a", "star", None)]
    items = [
        {"ItemId": str(hidden), "IsHidden": hidden, "Categories": None} for hidden in (True, False)
    ]
    assert get_available_ids(read_items(items)) == {"False"}


ADS = {"type": "search", "customer_id": "77"}


def test_ga4_nested_whose_first_rows_name_no_item(read_types, write_file, tmp_path):
    row = {"event_timestamp": "1740823200000000", "user_pseudo_id": "1.10", "ads": ADS}
    bought = [{"item_id": "a", "item_revenue": 7.5}, {"item_id": "b", "price": 2, "quantity": "3"}]
    rows = [row | {"event_name": "page_view", "items": []}] * 1100
    path = write_file([*rows, row | {"event_name": "purchase", "items": bought}])
    parquet = tmp_path / "ga4.parquet"
    duckdb.read_json(str(path)).write_parquet(str(parquet))
    expected = [("1.10", "a", "purchase", 7.5), ("1.10", "b", "purchase", 6)]
    assert read_types(path) == read_types(parquet) == expected


SESSION = [{"aid": 4, "ts": 1659304800025, "type": "clicks"}]
SESSION += [{"aid": 5, "ts": 1659304900025, "type": "orders"}]
LOGS = {
    "otto": [{"session": 1, "events": SESSION}],
    "otto flat": "session,aid,ts,type\n1,4,1659304800,0\n1,5,1659304900,2\n",
    "retailrocket": "timestamp,visitorid,event,itemid,transactionid\n"
    "1433221332117,1,clicks,4,\n1433221432117,1,orders,5,77\n",
    "personalize": "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE,IMPRESSION\n"
    "1,5,1659304900,orders,0.5,4|5\n1,4,1659304800,clicks,0.9,4|6\n",
    "segment warehouse": "id,anonymous_id,user_id,event,event_text,product_id,received_at,"
    "timestamp\nm,1,,a,clicks,4,2025-03-02,2025-03-01\nn,x,1,b,orders,5,2025-03-02,2025-03-02\n",
}


@pytest.mark.parametrize("name", LOGS)
def test_other_known_logs_need_no_options(read_types, name):
    assert read_types(LOGS[name]) == [("1", "4", "clicks", None), ("1", "5", "orders", None)]


def test_retailrockets_properties_give_each_items_latest_state(read_items):
    text = "timestamp,itemid,property,value\n30,1,available,0\n20,1,available,1\n"
    text += "20,1,categoryid,9\n20,1,790,n15360.000\n20,2,available,1\n"
    assert read_items(text) == [
        {"item_id": "1", "categories": ["9"], "available": False},
        {"item_id": "2", "available": True},
    ]


def test_hive_partitions_are_columns(write_file, read_types, tmp_path):
    for directory in ("event_type=dislike", "event_type=Add%20To%20Cart", "_temporary/0"):
        write_file("user,item\nann,a\n", f"log/{directory}/part-0.csv")
    write_file("user,item\nann,b\n", "log/event_type=__HIVE_DEFAULT_PARTITION__/part-0.csv")
    write_file("crc", "log/event_type=dislike/.part-0.csv.crc")
    expected = [("ann", "a", "Add To Cart"), ("ann", "b", None), ("ann", "a", "dislike")]
    assert [row[:3] for row in read_types(tmp_path / "log")] == expected
    assert [row[2] for row in read_types(tmp_path / "log/event_type=dis*")] == ["dislike"]


def test_sparks_quotes_and_part_files_are_read(write_file, read_items, tmp_path):
    text = 'item_id,title\n1,"Screen 27\\" matte"\n2,"A \\"big\\" one, 5\\""\n3,"C:\\\\"\n'
    assert [item["title"] for item in read_items(text)] == [
        'Screen 27" matte',
        'A "big" one, 5"',
        "C:\\",
    ]
    standard = read_items('item_id,title\n1,"C:\\"\n2,"a ""b"""\n')
    assert [item["title"] for item in standard] == ["C:\\", 'a "b"']

    for part, rows in enumerate(["1,Old\n2,Desk\n", "", "1,Lamp\n"]):
        write_file(f"item_id,title\n{rows}", f"items/part-{part}.csv")
    assert [item["title"] for item in read_items(tmp_path / "items")] == ["Desk", "Lamp"]


def test_a_shopify_order_is_its_customers_and_not_the_staffs(read_types):
    lines = [{"sku": "a", "price": "10.00", "quantity": 2, "total_discount": "2.00"}]
    order = {"user_id": 9, "financial_status": "paid", "cancelled_at": None, "line_items": lines}
    orders = [
        order | {"customer": {"id": 1}},
        order | {"email": "guest@example.com"},
        order | {"customer": {"id": 2}, "cancelled_at": "2025-03-02T11:00:00Z"},
    ]
    expected = [("1", "a", "purchase", 18), ("guest@example.com", "a", "purchase", 18)]
    assert read_types(orders) == read_types([{"orders": orders}]) == expected


def test_the_rows_within_an_envelope_are_read(read_types):
    call = {"type": "track", "event": "Product Viewed", "userId": "1", "properties": {"sku": 'a",'}}
    posted = [{"batch": [call], "sentAt": "2025-03-01T10:00:00Z"}]
    expected = [("1", 'a",', "Product Viewed", None)]
    assert read_types(posted) == expected
    options = {"item_column": "batch.properties.sku", "time_column": "none"}
    assert read_types(posted, **options, type_column="batch.event") == expected


def test_an_orders_money_is_counted_once(read_types):
    lines = [{"sku": "a", "price": 10, "quantity": 2}, {"sku": "b", "price": 5}]
    order = [{"user": "u", "type": "purchase", "revenue": 27, "lines": lines}]
    assert [row[3] for row in read_types(order)] == [20, 5]
    assert [row[3] for row in read_types(order, value_column="revenue")] == [27, None]


@pytest.mark.parametrize(
    "header",
    [
        "userId,event,messageId,anonymousId,properties.product_id,properties.value",
        "user_id,event_text,sku,anonymous_id,product_id,value",
    ],
)
def test_in_segments_tables_only_a_purchase_brings_money(read_types, header):
    text = f"{header}\nu,Product Added,1,,a,3\nu,Order Completed,2,,a,3\n"
    assert [row[1::2] for row in read_types(text)] == [("a", None), ("a", 3)]


def test_amplitude_and_mixpanel_keep_their_anonymous_events(read_types):
    row = {"amplitude_id": 1, "device_id": "d", "event_id": 1, "session_id": 5}
    rows = [row | {"user_id": None, "event_properties": {"sku": item}} for item in "ab"]
    assert [row[:2] for row in read_types(rows)] == [("d", "a"), ("d", "b")]
    rows = [{"properties": {"distinct_id": "d", "$user_id": u, "sku": "a"}} for u in (None, "u")]
    assert [row[0] for row in read_types(rows)] == ["u", "u"]


@pytest.mark.parametrize("cell", ["a|b|c", '"a, b, c"', '"{a,b,""c""}"', "a b c"])
def test_lists_without_brackets(read_types, cell):
    assert [row[1] for row in read_types(f"user,item_ids\nu,{cell}\n")] == ["a", "b", "c"]
    assert len(read_types(f"user,item_id\nu,{cell}\n")) == 1


def test_a_json_part_may_lack_the_user_key(write_file, read_types, tmp_path):
    write_file([{"item": "a"}], "log/part-0.json")
    write_file([{"user": "u", "item": "b"}], "log/part-1.json")
    assert read_types(tmp_path / "log") == [("u", "b", None, None)]


@pytest.mark.parametrize("options", [{}, {"item_column": "properties.product_id"}])
def test_a_json_part_may_have_only_page_views(write_file, read_types, tmp_path, options):
    write_file([{"user": "u", "name": "Home", "properties": {"path": "/"}}], "log/part-0.json")
    write_file(
        [{"event": "buy", "user": "u", "properties": {"product_id": "a"}}], "log/part-1.json"
    )
    assert read_types(tmp_path / "log", **options) == [("u", "a", "buy", None)]
    write_file([{"title": "Not events", "brand": "Reed"}], "log/part-2.json")
    with pytest.raises(UserError, match=r"part-2\.json.* no column"):
        read_types(tmp_path / "log", **options)


def test_json_within_a_string_is_parsed(read_types):
    call = {"type": "track", "event": "buy", "userId": "u"}
    rows = [call | {"properties": text} for text in ('{"sku": "a"}', '{"sku": ', {"sku": "b"})]
    assert [row[1] for row in read_types(rows)] == ["a", "b"]
    assert [row[1] for row in read_types(rows, item_column="properties.sku")] == ["a", "b"]


def test_one_unknown_status_does_not_put_drafts_on_sale(read_items):
    text = "id,status,is_deleted\na,active,0\nb,draft,0\nc,refurbished,0\nd,active,1\n"
    assert get_available_ids(read_items(text)) == {"a", "c"}


def test_products_from_a_shops_api_follow_their_stock(read_items):
    variant = {"inventory_management": "shopify", "inventory_quantity": 0}
    variants = [
        variant | {"sku": "sold-out"},
        variant | {"sku": "stocked", "inventory_quantity": 2},
        variant | {"sku": "uncounted", "inventory_management": None},
    ]
    shopify = [{"products": [{"id": 1, "handle": "h", "status": "active", "variants": variants}]}]
    assert get_available_ids(read_items(shopify, id_column="variants.sku")) == {
        "stocked",
        "uncounted",
    }
    woo = {"id": 1, "catalog_visibility": "visible", "stock_status": "instock"}
    assert "paid.pdf" not in str(read_items([woo | {"downloads": [{"file": "paid.pdf"}]}]))


def test_shopify_orders_are_purchases_and_reversed_ones_are_refunds(read_events):
    events = read_events(SHOPIFY_ORDERS, items=SHOPIFY_PRODUCTS)
    assert [(e.user_id[:3], e.item_id, e.type, e.order_id, e.value) for e in events] == [
        ("ann", "TEE-S", "purchase", "#1", 36),
        ("ann", "TEE-M", "purchase", "#1", 21),
        ("ann", "MUG-R", "refund", "#3", 9),
        ("ann", "MUG-B", "refund", "#3", 9),
        ("bob", "MUG-R", "refund", "#2", 9),
    ]
    assert events[1].time == 1_740_819_600 * SECOND


def test_a_sku_that_a_shopify_order_repeats_is_added_up(read_events):
    text = """\
Name,Email,Financial Status,Currency,Created at,Lineitem quantity,Lineitem price,Lineitem sku
#7,ann@example.com,paid,CAD,2025-03-01 10:00:00 +0000,1,10.00,A
#7,ann@example.com,,,2025-03-01 10:00:00 +0000,3,10.00,A
"""
    assert [(e.value, e.quantity, e.currency) for e in read_events(text)] == [(40, 4, "CAD")]


def test_shopify_products_with_unknown_stock_state_no_availability(read_items):
    text = """\
Handle,Title,Variant SKU,Variant Inventory Tracker,Variant Inventory Policy,Status,Image Src,\
Variant Image
tee,Tee,S,shopify,deny,active,tee.jpg,
tee,,M,shopify,deny,,back.jpg,medium.jpg
cap,Cap,C,shopify,deny,draft,cap.jpg,
"""
    assert [(item.get("available"), item["attributes"]["image"]) for item in read_items(text)] == [
        (None, "tee.jpg"),
        (None, "medium.jpg"),
        (False, "cap.jpg"),
    ]


def test_a_google_feed_gives_product_types_and_current_sale_prices(read_items):
    header = "id title link image_link availability price sale_price sale_price_effective_date"
    header += " product_type google_product_category expiration_date"
    rows = [
        'G1;27" matte;l;1.jpg;in_stock;100.00 USD;15.00 USD;;Tech > Monitors;305;',
        "G2;Cable;l;2.jpg;in_stock;5.00 USD;4.00 USD;2020-01-01/2020-02-01;;259;2020-01-01T00:00Z",
    ]
    first, second = read_items("\n".join([header.replace(" ", ";"), *rows]).replace(";", "\t"))
    assert (first["categories"], first["available"]) == (["Tech", "Tech > Monitors"], True)
    assert (first["attributes"]["price"], first["attributes"]["image"]) == ("15.00 USD", "1.jpg")
    assert (second["attributes"]["price"], second["available"]) == ("5.00 USD", False)
    assert "categories" not in second


@pytest.mark.parametrize(("item_id", "first_id"), [("8", "7"), ("hat-red", "hat")])
def test_the_column_that_matches_the_events_is_the_id(read_items, item_id, first_id):
    items = read_items(WOO_PRODUCTS, events=[f"user,item\nann,{item_id}\n"])
    assert (items[0]["item_id"], len(items)) == (first_id, 6)


def test_ga4_joins_a_visitor_to_its_login(read_types):
    text = """\
event_date,event_timestamp,event_name,user_id,user_pseudo_id,item_id,price,quantity
20250301,1740823200000000,view_item,,1.10,a,5,1
20250301,1740823201000000,view_promotion,,1.10,(not set),,
20250301,1740823202000000,purchase,ann,1.10,a,5,2
20250301,1740823203000000,view_item,null,2.20,b,5,1
"""
    assert read_types(text) == [
        ("2.20", "b", "view_item", None),
        ("ann", "a", "view_item", None),
        ("ann", "a", "purchase", 10),
    ]


def test_amazon_reviews_join_their_products(read_types):
    review = {"asin": "RED", "parent_asin": "P", "timestamp": 1588687728923}
    reviews = [review | {"rating": n, "user_id": n, "verified_purchase": n > 1} for n in (1, 5)]
    products = [{"title": "Comb", "average_rating": 4.5, "parent_asin": "P"}]
    assert [row[1:3] for row in read_types(reviews, items=products)] == [
        ("P", "dislike"),
        ("P", None),
    ]


def test_date_partitions_give_the_time_only_if_no_column_may(write_file, read_times, tmp_path):
    write_file("user,item\nann,a\n", "log/year=2024/month=1/day=31/part-0.csv")
    write_file(gzip.compress(b""), "log/year=2024/month=1/day=31/part-1.csv.gz")
    assert read_times(tmp_path / "log") == [("ann", "a", 1_706_659_200 * SECOND)]
    write_file("user,item,began\nann,a,1706711405\n", "log/date=2024-01-31/part-0.csv")
    with pytest.raises(UserError, match="--time-column began"):
        read_times(tmp_path / "log")
