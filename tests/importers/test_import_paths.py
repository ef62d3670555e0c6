"""Dotted paths, and the rows that lists give."""

import json
import random

import pytest

from nextitem.errors import UserError
from nextitem.times import SECOND

KEYS = ["a", "b c", "it's", "x/y", "~0", '"', "é", "*", "$", "0", "[1]", "\\", "%"]


@pytest.mark.parametrize(
    "cell", ["['a', 'b', '7']", '["a", "b", 7]', "['a' 'b'\n '7']", "[a, b, 7]"]
)
def test_a_list_in_a_cell_of_text_is_an_event_for_each_element(read_times, cell):
    text = 'session_id,item_id\n1,"{}"\n2,[]\n3,[ 8  9]\n'.format(cell.replace('"', '""'))
    assert [item for _, item, _ in read_times(text)] == list("ab789")


def test_a_list_that_was_printed_with_a_gap_is_refused(read_times):
    with pytest.raises(UserError, match="line 3 has a list"):
        read_times("user,item\nu,[1 2]\nv,[1 2 ... 8 9]\n")


def test_a_bracketed_id_is_no_list(read_times):
    assert [item for _, item, _ in read_times("user,item\nu,[new]\nu,[old]\n")] == [
        "[new]",
        "[old]",
    ]


def test_lists_side_by_side_go_together(read_times):
    rows = [
        {"user": "u", "item_ids": ["b", "a"], "ts": [9, 3]},
        {"user": "v", "item_ids": "c", "ts": 1},
    ]
    assert read_times(rows) == [("u", "a", 3 * SECOND), ("u", "b", 9 * SECOND), ("v", "c", SECOND)]
    with pytest.raises(UserError, match="row 3 has lists of different lengths"):
        read_times([*rows, {"user": "w", "item_ids": ["a", "b", "c"], "ts": [1, 2]}])


def test_an_orders_id_and_total_are_not_its_items(read_types):
    lines = [{"sku": "a"}, {"sku": "b"}]
    order = {"customer": {"id": 1}, "event_id": "o1", "value": 30, "lines": lines}
    assert read_types([order, order], event_type="view") == [
        ("1", "a", "view", 30),
        ("1", "b", "view", None),
    ]


def test_a_products_own_type_is_not_the_events(read_types):
    row = {"user": {"id": "u", "type": "member"}, "product": {"id": "a", "type": "shoe"}}
    assert read_types([row]) == [("u", "a", None, None)]


def test_json_inside_a_csv_cell_is_searched_for_the_item(read_times):
    text = 'distinct_id,properties\nu,"{""product_id"": 7}"\nv,{}\n'
    assert [row[:2] for row in read_times(text)] == [("u", "7")]


def test_a_path_with_no_values_is_refused(read_times):
    rows = [{"user": "u", "cart": {"sku": "a"}}]
    with pytest.raises(UserError, match=r"(?s)no columns named 'basket.sku'.*cart.sku"):
        read_times(rows, item_column="basket.sku")
    with pytest.raises(UserError, match=r"No row has both"):
        read_times(rows, item_column="cart.code")
    with pytest.raises(UserError, match=r"no columns named 'cart.when'"):
        read_times(rows, time_column="cart.when")


def test_paths_select_an_item_files_columns(read_items):
    variants = [{"sku": "A1", "in_stock": True, "price": 5}, {"sku": "A2", "in_stock": False}]
    product = {"info": {"label": "Lamp"}, "groups": [{"label": "x"}, {"label": "y"}]}
    options = {"id_column": "variants.sku", "title_column": "info.label"}
    first, second = read_items(
        [product | {"variants": variants}], category_column="groups.label", **options
    )
    assert (first["item_id"], first["available"], first["attributes"]["price"]) == ("A1", True, 5)
    assert (second["title"], second["categories"], second["available"]) == (
        "Lamp",
        ["x", "y"],
        False,
    )


def collect_path_values(value, keys):
    """The plain reference: every value at the end of a path."""
    if isinstance(value, list):
        return [leaf for element in value for leaf in collect_path_values(element, keys)]
    if keys:
        return collect_path_values(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else []
    return [] if value in (None, "") else [str(value)]


@pytest.mark.parametrize("seed", range(8))
def test_any_path_through_any_shapes_equals_a_plain_reference(read_times, seed):
    generator = random.Random(seed)
    path = [generator.choice(KEYS[:9]), *generator.choices(KEYS, k=generator.randrange(4))]

    def generate_value(keys, in_list=False):
        if not in_list and generator.random() < 0.4:
            return [generate_value(keys, True) for _ in range(generator.randrange(4))]
        if not keys or generator.random() < 0.1:
            return generator.choice([None, "", "x", "[y]", "é'\"", 7, 10**20])
        return {"other": [1, 2], keys[0]: generate_value(keys[1:])}

    rows = [{"user": f"{n:02}", path[0]: generate_value(path[1:])} for n in range(40)]
    expected = [(row["user"], item) for row in rows for item in collect_path_values(row, path)]
    assert [
        row[:2] for row in read_times(rows, item_column=".".join(path), accept_unread=True)
    ] == expected


def test_any_text_as_a_column_is_read_or_refused_in_a_sentence(write_file, read_events):
    generator = random.Random(0)
    path = write_file(
        json.dumps({"user": "u", "item": "i", "a": {"b": [{"c": 1}], "": 2}, "n": None})
    )
    parts = [*KEYS, "", ".", "b", "c", "n", "none", "9" * 30, "²", "٣", "'); --", "\0", "{", "\n"]
    for _ in range(40):
        name = ".".join(
            ["a"] * generator.randrange(2) + generator.choices(parts, k=generator.randrange(1, 4))
        )
        role = generator.choice(["user", "item", "time", "type", "value", "rating"])
        try:
            assert len(read_events(path, **{f"{role}_column": name})) == 1
        except UserError as error:
            assert "Can't read" not in str(error)
