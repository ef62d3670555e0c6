import duckdb
import pytest

from nextitem.errors import UserError
from nextitem.importers import AmbiguousInputError

STORY = {"item_id": "01", "title": "Toy Story, The", "categories": ["Animation", "Comedy"]}
DAT = "01::Toy Story, The::Animation|Comedy\n"


@pytest.mark.parametrize(
    "content",
    [
        'movieId,title,genres\n01,"Toy Story, The",Animation|Comedy\n',
        "item_id:token\ttitle:token_seq\tclass:token_seq\n01\tToy Story, The\tAnimation Comedy",
        "item_id:token\ttitle\tcategories:token_seq\n01\tToy Story, The\t'Animation', 'Comedy'",
        "Stock\n\nid;Name;Category_L1;Category_L2\n01; Toy Story, The ;Animation;Comedy\nTotal;;;",
        '{"item_id": "01", "title": "Toy Story, The", "categories": ["Animation", "Comedy"]}',
    ],
)
def test_the_usual_item_files_need_no_options(read_items, content):
    assert read_items(content) == [STORY]


def test_other_columns_become_attributes(read_items):
    assert read_items("ITEM_ID,GENRES,PRICE,CREATION_TIMESTAMP\n1,a|b,9.50,\n") == [
        {"item_id": "1", "categories": ["a", "b"], "attributes": {"PRICE": "9.50"}}
    ]
    line = '{"id": 1, "available": false, "price": 9.5, "x": null, "attributes": {"size": [1]}}'
    assert read_items(line) == [
        {"item_id": "1", "available": False, "attributes": {"price": 9.5, "size": [1]}}
    ]


def test_descriptions_stand_in_for_titles_only_when_short(read_items):
    assert read_items("StockCode,Description\n1,LAMP\n") == [{"item_id": "1", "title": "LAMP"}]
    (item,) = read_items(f"ITEM_ID,DESCRIPTION\n1,{'x' * 3000}\n")
    assert item == {"item_id": "1", "attributes": {"DESCRIPTION": "x" * 3000}}


def test_parquet_cells_keep_their_types(read_items, tmp_path):
    path = tmp_path / "made.parquet"
    duckdb.sql(
        "SELECT 7 AS item_id, ['a|b', 'c'] AS categories, true AS available, 2.5::DOUBLE AS price"
    ).write_parquet(str(path))
    assert read_items(path.read_bytes()) == [
        {
            "item_id": "7",
            "categories": ["a|b", "c"],
            "available": True,
            "attributes": {"price": 2.5},
        }
    ]


def test_a_headerless_file_is_id_title_and_categories(read_items):
    assert read_items(DAT, separator="::") == read_items(DAT, item_column="1") == [STORY]
    quoted = read_items('2::"Weird" Al::\n', separator="::")
    assert quoted == [{"item_id": "2", "title": '"Weird" Al'}]
    with pytest.raises(UserError, match=r"--id-column 1 +'01'"):
        read_items(DAT)


def test_availability_is_read_from_words_and_counts(read_items):
    text = "sku,in stock\n1.0,yes\n2.0,Out of stock\n3.0,0\n4.0,12\n5.0,\n,no\n1.0,FALSE\n"
    assert {item["item_id"]: item.get("available") for item in read_items(text)} == {
        "1": False,
        "2": False,
        "3": False,
        "4": True,
        "5": None,
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,Desk,,maybe,", "available is 'maybe'"),
        ("2,Desk, oak,,,x", "does not have as many cells"),
        ("x" * 257 + ",,,,", "the id may have at most 256"),
        (f"2,{'x' * 2001},,,", "the title may have at most 2,000"),
        (f"2,,{'|'.join(map(str, range(201)))},,", "at most 200 categories"),
        ("2,,,," + "x" * 70_000, "the attributes may have at most"),
    ],
    ids=range(6),
)
def test_a_bad_row_is_refused_by_its_line(read_items, row, message):
    with pytest.raises(UserError, match=f"line 3.*{message}"):
        read_items(f"item_id,title,category,available,note\n1,Lamp,,true,\n{row}\n")


def test_nested_category_lists_are_flattened(read_items):
    line = '{"id": 1, "categories": [["a", "b"], ["a", "c"]], "availability": "preorder"}'
    assert read_items(line) == [{"item_id": "1", "categories": ["a", "b", "c"], "available": True}]
    with pytest.raises(UserError, match="row 2 has a list or an object"):
        read_items(line + '\n{"id": {"a": 2}}')


def test_an_api_response_gives_availability_and_category_names(read_items):
    hat = {
        "id": 1,
        "name": "Hat",
        "status": "publish",
        "stock_status": "instock",
        "tags": ["a", "b"],
    }
    hat["categories"] = [{"id": 5, "name": "Hats"}, {"id": 6, "name": "Sale"}, {"name": "Wool"}]
    products = [
        hat,
        hat | {"id": 2, "status": "draft"},
        hat | {"id": 3, "stock_status": "outofstock"},
    ]
    items = read_items([{"products": products}])
    assert items == read_items(products)
    assert [item["available"] for item in items] == [True, False, False]
    assert items[0]["categories"] == ["Hats", "Sale", "Wool"]
    assert items[0]["attributes"] == {"status": "publish", "tags": ["a", "b"]}


def test_options_name_an_items_columns(read_items):
    text = "ref,id,label,name,aisle,category,gone,available\nA,1,Lamp,x,Home,y,no,no\n"
    options = {"id_column": "ref", "title_column": "label", "category_column": "5"}
    (item,) = read_items(text, available_column="none", **options)
    assert (item["item_id"], item["title"], item["categories"]) == ("A", "Lamp", ["Home"])
    assert "available" not in item
    assert read_items(text, available_column="gone")[0]["available"] is False


def test_prices_with_commas_become_numbers_that_filters_compare(read_items):
    items = read_items("id;price\n1;1.249,50\n2;12,5\n3;9.90\n4;1,234\n5;\\N\n")
    prices = [item.get("attributes", {}).get("price") for item in items]
    assert prices == ["1249.5", "12.5", "9.90", "1,234", None]


def test_options_meant_for_the_events_do_not_misread_the_items(read_items):
    options = {"separator": "::", "user_column": "1", "item_column": "2", "events": ["u::01\n"]}
    assert read_items(DAT, **options) == [STORY]
    assert read_items("item_id,title\n01,Lamp\n", **options) == [{"item_id": "01", "title": "Lamp"}]
    items = read_items("id,ref\n1,A\n", item_column="ref", events=["user,ref\nu,A\n"])
    assert items == [{"item_id": "A", "attributes": {"id": "1"}}]


def test_ordinary_attributes_raise_no_question_and_set_no_availability(read_items):
    header = "id,status,published,organic,quantity,on_sale,country\n"
    items = read_items(header + "1,used,1999,true,6,0,NO\n2,new,2004,false,12,1,SE\n")
    assert [item.keys() for item in items] == [{"item_id", "attributes"}] * 2


def test_stock_sets_availability_unless_the_row_states_it(read_items):
    text = "sku,stock,available,active\na,0,,\nb,3,,\nc,0,true,\nd,3,,0\ne,,,\n"
    items = read_items(text)
    assert [item.get("available") for item in items] == [False, True, True, False, None]
    assert items[1]["attributes"] == {"stock": "3"}


def test_rows_of_one_item_are_joined_and_an_empty_cell_erases_nothing(read_items):
    text = "item_id,title,category,available,price\nA,Pan,Kitchen,false,45\nA,Pfanne,,,\n"
    expected = {"title": "Pfanne", "categories": ["Kitchen"], "available": False}
    assert read_items(text) == [{"item_id": "A", **expected, "attributes": {"price": "45"}}]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("product_online", "1 2"),
        ("status", "1 2"),
        ("status", "active retired"),
        ("Quantity", "20 0"),
        ("active", "igen nem"),
        ("voorraad", "0 4"),
        ("estado", "Agotado Disponible"),
        ("Aktiv", "ja nein"),
        ("lifecycle", "current discontinued"),
        ("Can be sold", "True False"),
    ],
)
def test_a_column_that_may_mean_availability_is_a_question(read_items, name, cells):
    text = f"id,{name}\n" + "".join(f"i{n},{cell}\n" for n, cell in enumerate(cells.split()))
    with pytest.raises(AmbiguousInputError, match="may say whether an item is available"):
        read_items(text)
    assert len(read_items(text, accept_unread=True)) == 2


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Kitchen,Sale", "Kitchen"], ["Kitchen", "Sale"]),
        (["Kitchen; Sale", "Hats; Sale"], ["Kitchen", "Sale"]),
        (["Beer, Wine|Sale", "Hats"], ["Beer, Wine", "Sale"]),
        (["Toys, Games & Puzzles", "Toys"], ["Toys, Games & Puzzles"]),
        (["Food, Drink & Tobacco > Tea"], ["Food, Drink & Tobacco", "Food, Drink & Tobacco > Tea"]),
    ],
)
def test_categories_are_split_where_the_column_shows_the_separator(read_items, cells, expected):
    text = "id,categories\n" + "".join(f'i{n},"{cell}"\n' for n, cell in enumerate(cells))
    assert read_items(text)[0]["categories"] == expected


@pytest.mark.parametrize("other_cell", ["Hats", "Kitchen;Sale"])
def test_a_category_separator_that_nothing_shows_is_a_question(read_items, other_cell):
    text = f'id,categories\na,"Kitchen,Sale"\nb,{other_cell}\n'
    with pytest.raises(AmbiguousInputError, match="--category-separator"):
        read_items(text)
    assert read_items(text, category_separator=",")[0]["categories"] == ["Kitchen", "Sale"]
    assert read_items(text, category_separator="none")[0]["categories"] == ["Kitchen,Sale"]


def test_dates_become_iso_8601_by_the_rule_for_events(read_items):
    text = "id,released,sizes\na,02/03/2026,10/12/14\nb,14/03/2026 10:30,8/10/12\nc,soon,\n"
    assert [item["attributes"] for item in read_items(text, timezone="Europe/Paris")] == [
        {"released": "2026-03-02", "sizes": "10/12/14"},
        {"released": "2026-03-14T09:30:00Z", "sizes": "8/10/12"},
        {"released": "soon"},
    ]
    with pytest.raises(AmbiguousInputError, match="--date-order"):
        read_items("id,released\na,02/03/2026\n")


def test_available_column_does_not_list_inactive_items_or_read_codes_as_counts(read_items):
    text = "id,Active (0/1),Quantity,online\na,1,5,1\nb,0,5,2\nc,1,0,1\n"
    items = read_items(text, available_column="Quantity", accept_unread=True)
    assert [item["available"] for item in items] == [True, False, False]
    with pytest.raises(AmbiguousInputError, match="online may say"):
        read_items(text, available_column="online")


def test_rows_with_different_skus_are_available_if_any_is(read_items):
    text = "product_id,sku,title,stock\n1,S,Shirt,0\n1,M,,5\n1,L,,0\n"
    (item,) = read_items(text, id_column="product_id")
    assert (item["title"], item["available"]) == ("Shirt", True)


def test_item_ids_that_a_spreadsheet_rounded_are_a_question(read_items):
    with pytest.raises(AmbiguousInputError, match="lost digits"):
        read_items("item_id,title\n4.00638E+12,Pan\n4.00638E+12,Mug\n")


def test_a_blocked_column_blocks_the_item(read_items):
    assert read_items("item_id,blocked\nPOST,true\n") == [{"item_id": "POST", "blocked": True}]


def test_spreadsheet_day_numbers_are_dates_only_in_a_column_named_like_one(read_items):
    (item,) = read_items("id,released,zip\na,46095,46095\n")
    assert item["attributes"] == {"released": "2026-03-14", "zip": "46095"}


def test_an_item_file_with_no_rows_has_no_items(read_items):
    assert read_items("sku,stock\n") == []
