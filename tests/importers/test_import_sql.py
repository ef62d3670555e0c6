"""`--sql`, `--items-sql` and `--event-type`."""

import duckdb
import pytest

from nextitem.errors import UserError
from nextitem.times import SECOND, UNTIMED

LABELLED = "user_id,item_id,timestamp,clicked\nu,007,1,1\nu,b,2,0\n"
BEHAVIORS = """\
1\tU11\t11/13/2019 8:36:57 AM\tN101 N102\tN201-1 N202-0
2\tU12\t11/14/2019 1:05:10 PM\t\tN202-0 N204-1
"""


def test_sql_filters_text_as_written_and_asks_nothing_about_its_columns(read_times):
    sql = "SELECT * FROM input WHERE clicked = '1'; -- only clicks"
    assert read_times(LABELLED, sql=sql) == [("u", "007", SECOND)]


def test_sql_unpacks_lists_of_a_headerless_file(read_times):
    sql = """SELECT "2" AS user_id, "3" AS timestamp, split_part(shown, '-', 1) AS item_id
        FROM input, unnest(string_split("5", ' ')) AS t(shown) WHERE shown LIKE '%-1'"""
    expected = [("U11", "N201", 1_573_634_217 * SECOND), ("U12", "N204", 1_573_736_710 * SECOND)]
    assert read_times(BEHAVIORS, sql=sql) == expected


def test_sql_joins_another_local_file(read_types, write_file):
    orders = write_file("id,customer\n1,ann\n", "orders.csv")
    sql = f"""SELECT customer AS user_id, sku AS item_id, total AS value, '2024-01-31' AS timestamp
        FROM input JOIN read_csv('{orders}', all_varchar = true) AS o ON o.id = input.parent"""
    events = read_types("parent,sku,total\n1,a,9.5\n", sql=sql, event_type="purchase")
    assert events == [("ann", "a", "purchase", 9.5)]


def test_row_index_runs_through_files_of_any_format(read_times):
    sql = "SELECT who AS user_id, what || row_index AS item_id FROM input ORDER BY row_index DESC"
    events = read_times("who,what\nu,a\n\nu,b\n", [{"what": "c", "who": "u"}], sql=sql)
    assert events == [("u", item, UNTIMED) for item in ("c2", "b1", "a0")]


def test_sql_unnests_parquet_lists_and_reads_json_paths(read_times, tmp_path):
    duckdb.sql("SELECT 7 AS buyer, [{code: 'a'}] AS lines").write_parquet(str(tmp_path / "p"))
    sql = "SELECT buyer AS user_id, unnest(lines).code AS item_id, 5 AS timestamp FROM input"
    assert read_times(tmp_path / "p", sql=sql) == [("7", "a", 5 * SECOND)]
    sql = "SELECT buyer AS user_id, line ->> 'code' AS item_id, 5 AS timestamp FROM input"
    assert read_times([{"buyer": 7, "line": {"code": "a"}}], sql=sql) == [("7", "a", 5 * SECOND)]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT user_id, item_id FROM input", "ORDER BY"),
        ("SELECT user_id, item_id FROM (FROM input ORDER BY row_index)", "ORDER BY"),
        ("SELECT user, item_id FROM input WHERE clickd", 'columns of input: "user_id".*"clicked"'),
        ("SELEC 1", "The query failed"),
        ("DELETE FROM input", "one SELECT"),
        ("FROM input; FROM input", "one SELECT"),
        ("SELECT *, clicked AS item_id FROM input", "two columns named item_id"),
        ("SELECT user_id, timestamp FROM input", "Which is the item"),
        ("SELECT user_id, item_id, 'soon' AS timestamp FROM input", "result, row 1: 'soon'"),
    ],
)
def test_an_unusable_query_is_refused_with_its_cause(read_events, sql, message):
    with pytest.raises(UserError, match=message):
        read_events(LABELLED, sql=sql)


def test_sql_refuses_a_ragged_input_row(read_events):
    with pytest.raises(UserError, match="line 4 does not have as many cells"):
        read_events(LABELLED + "u,c\n", sql="FROM input")


def test_sql_refuses_to_add_up_copies_from_overlapping_files(read_events):
    first = "user_id,item_id,timestamp,order_id,value\nu,a,1,o1,10\n"
    with pytest.raises(UserError, match="The files share rows"):
        read_events(first, first + "u,b,2,o2,5\n", sql="FROM input", event_type="purchase")


def test_event_type_applies_only_to_rows_that_have_none(read_events):
    events = read_events("user,item,type\nu,a,\nu,b,view\n", event_type="purchase")
    assert [event.type for event in events] == ["purchase", "view"]


def test_items_sql_gives_the_catalogue_and_the_summary_names_unread_columns(open_inputs):
    sql = """SELECT nr AS item_id, state = '1' AS available, string_split(tags, '/') AS categories
        FROM input"""
    with open_inputs(items="nr,state,tags,note\n007,2,a/b,x\n", items_sql=sql) as inputs:
        (item,) = inputs.items.iterate_updates()
        assert "leaves unread: note" in inputs.summary
    assert item == {"item_id": "007", "categories": ["a", "b"], "available": False}
