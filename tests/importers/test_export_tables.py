import csv

import duckdb
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nextitem.errors import UserError
from nextitem.exporters.tables import EVENT_COLUMNS, write_table
from nextitem.importers import FileOptions, read_inputs
from nextitem.model.data.events import Event
from nextitem.model.data.roles import EventTypeMapping
from nextitem.times import UNTIMED

SPECIAL_TEXTS = [
    "-5",
    "=A",
    "'x",
    "'=A",
    "''=A",
    "1.0",
    "'1.0",
    "@a",
    "+1",
    " =A",
    "\t",
    "a\rb",
    "a\r\n",
]
SPECIAL_TEXTS += ['"', "a,b", " ", "NA", "user_id", "item_id", "\n", "\\N"]
IDS = st.sampled_from(SPECIAL_TEXTS) | st.text("'=-1.0, \n\r\"é\0", min_size=1, max_size=5)
TIMES = st.just(UNTIMED) | st.integers(0, 1_700_000_000_000_000)
OPTIONAL_IDS = st.none() | IDS
AMOUNTS = st.none() | st.sampled_from([0.125, 1234.0, 1e-7, 1e21])
EVENTS = st.builds(
    Event,
    *(IDS, IDS, TIMES, OPTIONAL_IDS, OPTIONAL_IDS, OPTIONAL_IDS),
    value=AMOUNTS | st.just(-5.5),
    anonymous=st.booleans(),
    order_id=OPTIONAL_IDS,
    quantity=AMOUNTS,
    currency=st.sampled_from([None, "EUR"]),
    import_id=st.none(),
    sent_time=st.none(),
)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.lists(EVENTS, min_size=1, max_size=30, unique_by=lambda event: event[0]))
@example([Event(text, text, 1, text, text, text, order_id=text) for text in SPECIAL_TEXTS])
@example([Event("1.0", "2.0", UNTIMED), Event("1.0", "2.0", 1_234_567)])
@example([Event("user_id", "item_id", 1), Event(" ", " ", UNTIMED)])
@example([Event("u", "", 2, "refund", order_id="0"), Event("u", "a", 1, "buy", value=-1.0)])
def test_exported_events_read_back_and_hold_no_formula(tmp_path_factory, name, events):
    path = tmp_path_factory.mktemp("export") / name
    with write_table(path, EVENT_COLUMNS) as write:
        write(dict(zip(EVENT_COLUMNS, zip(*events, strict=True), strict=False)))
    with read_inputs([path], None, FileOptions(), EventTypeMapping()) as inputs:
        (chunk,) = inputs.events.iterate_chunks(100)
    assert chunk == sorted(events, key=lambda event: (event.user_id, event.time))
    if name.endswith("csv"):
        with path.open(newline="", encoding="utf-8") as text:
            cells = [
                cell for row in csv.DictReader(text) for key, cell in row.items() if key != "value"
            ]
        assert not [cell for cell in cells if cell.lstrip(" ").startswith(tuple("=+-@\t\r"))]


@pytest.mark.parametrize("name", ["out.CSV", "out.csv.gz", "out.parquet"])
def test_batches_of_arrays_keep_their_order(tmp_path, name):
    with write_table(
        tmp_path / name, {"id": "text", "rank": "integer", "score": "number"}
    ) as write:
        for ranks in np.split(np.arange(10_000), [0, 1, 7000]):
            ids = np.array([f"i{rank}" for rank in ranks], object)
            write({"id": ids, "rank": ranks, "score": (ranks / -2).astype(np.float32)})
    rows = duckdb.sql(f"FROM '{tmp_path / name}'").fetchall()
    assert rows == [(f"i{rank}", rank, rank / -2) for rank in range(10_000)]


def test_an_empty_export_has_its_header(tmp_path):
    with write_table(tmp_path / "out.csv", {"a": "text", "b": "time"}):
        pass
    assert (tmp_path / "out.csv").read_text() == "a,b\n"


def test_a_failed_export_leaves_the_old_file(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(ConnectionError), write_table(path, {"a": "text"}) as write:
        write({"a": ["x"]})
        raise ConnectionError
    with pytest.raises(duckdb.Error), write_table(path, {"a": "integer"}) as write:
        write({"a": [*range(5000), "fails while the file is written"]})
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "must end in"), ("no/a.csv", "writable directory")]
)
def test_a_wrong_path_is_refused_before_any_work(tmp_path, name, message):
    with pytest.raises(UserError, match=message), write_table(tmp_path / name, EVENT_COLUMNS):
        pytest.fail("The export began.")


def test_write_table_guards_formulas_but_not_numbers_in_attribute_columns(tmp_path):
    values = ["-5", "-0.25", "-1e-05", "-5+A1", "=1", "+49"]
    with write_table(tmp_path / "out.csv", {"delta": "attribute"}) as write:
        write({"delta": values})
    expected = ["delta", "-5", "-0.25", "-1e-05", "'-5+A1", "'=1", "'+49"]
    assert (tmp_path / "out.csv").read_text().split() == expected
