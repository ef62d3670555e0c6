import json
import socket
import time

import pytest
from harness import generate_unique_id, get_item_ids, quote_id, wait_until


def test_post_events_stores_a_repeated_batch_once(trained_server):
    user = generate_unique_id()
    timed = {"user_id": user, "item_id": "i1", "timestamp": 1_700_000_000}
    batch = [timed, timed, {"user_id": user, "item_id": "i2", "event_id": "e"}]
    assert trained_server.post("/events", batch) == {"accepted": 2, "duplicates": 1}
    assert trained_server.post("/events", batch) == {"accepted": 0, "duplicates": 3}
    assert trained_server.get_stored_item_ids(user) == ["i1", "i2"]


def test_post_events_reads_every_timestamp_format_alike(trained_server):
    user = generate_unique_id()
    timestamps = [
        1_700_000_000.25,
        1_700_000_000_250,
        "1700000000.25",
        "2023-11-14T22:13:20.25Z",
        "2023-11-14 22:13:20.250",
        "2023-11-15T00:13:20.25+02:00",
    ]
    events = [{"user_id": user, "item_id": "i1", "timestamp": value} for value in timestamps]
    assert trained_server.post("/events", events) == {"accepted": 1, "duplicates": 5}
    assert (
        trained_server.get(f"/users/{user}")["events"][0]["timestamp"]
        == "2023-11-14T22:13:20.250000Z"
    )


def test_post_events_sorts_late_events_and_accepts_a_future_one(trained_server):
    user = trained_server.create_user("i2")
    trained_server.post(
        "/events", {"user_id": user, "item_id": "i3", "timestamp": time.time() + 600}
    )
    trained_server.post(
        "/events", {"user_id": user, "item_id": "i1", "timestamp": time.time() - 600}
    )
    assert trained_server.get_stored_item_ids(user) == ["i1", "i2", "i3"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("timestamp", "NaN"),
        ("timestamp", "-Infinity"),
        ("timestamp", '"2999-01-01"'),
        ("timestamp", "1700000000000000"),
        ("timestamp", '"0001-01-01T00:00:00Z"'),
        ("timestamp", '"yesterday"'),
        ("timestamp", "true"),
        ("timestamp", "9" * 400),
        ("event_id", '""'),
        ("event_id", "1.5"),
        ("type", "false"),
        ("value", "NaN"),
        ("value", "true"),
        ("type", '"' + "x" * 257 + '"'),
        ("quantity", "0"),
        ("quantity", '"2"'),
        ("currency", '"dollars"'),
        ("order_id", '""'),
        ("user_id", '"undefined"'),
        ("item_id", "null"),
        ("timestmap", "1700000000"),
    ],
    ids=lambda text: text[:20],
)
def test_one_invalid_event_is_named_and_none_is_stored(trained_server, field, value):
    user = generate_unique_id()
    valid_fields = f'"user_id": "{user}", "item_id": "i1"'
    response = trained_server.http.post(
        "/events", content=f'[{{{valid_fields}}}, {{{valid_fields}, "{field}": {value}}}]'
    )
    assert response.status_code == 422
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["index"] == 1
    assert response.json()["detail"].startswith(f"[1].{field}: ")
    assert trained_server.get_stored_item_ids(user) == []


def test_an_integer_id_is_its_decimal_string(trained_server):
    number = 10**30 + time.time_ns()
    trained_server.post(
        "/events", [{"user_id": number, "item_id": item} for item in (7, "007", -5)]
    )
    assert trained_server.get_stored_item_ids(str(number)) == ["7", "007", "-5"]


@pytest.mark.parametrize(
    "name",
    ["a/b", "/", "100%", "%2F", "merge", "..", "a b+c?d#e", "Ünï☃𝄞", "{a}", "a\nb\0", "𝄞" * 256],
    ids=lambda name: ascii(name[:12]),
)
def test_any_id_works_in_every_path(trained_server, name):
    path = quote_id(name)
    trained_server.post("/events", [{"user_id": name, "item_id": item} for item in ("i1", name)])
    trained_server.put_items({"item_id": name, "title": "Odd"})
    assert trained_server.get(f"/users/{path}")["user_id"] == name
    assert trained_server.get_stored_item_ids(name) == ["i1", name]
    assert trained_server.get(f"/recommend/{path}")["source"] == "model"
    assert trained_server.get(f"/items/{path}")["item_id"] == name
    assert len(get_item_ids(trained_server.get(f"/similar/{path}"))) == 10
    assert name in get_item_ids(trained_server.get("/recommend/nobody", k=500))
    assert name not in get_item_ids(trained_server.get("/recommend/nobody", k=500, exclude=name))
    for resource in ("users", "items", "users", "items"):
        assert trained_server.http.delete(f"/{resource}/{path}").status_code == 204
    assert trained_server.get_stored_item_ids(name) == []
    assert trained_server.http.get(f"/items/{path}").status_code == 404


def test_a_merge_interleaves_in_time_and_can_be_repeated(trained_server):
    guest, account = generate_unique_id(), generate_unique_id()
    owners = [account, guest, account, guest]
    trained_server.post(
        "/events",
        [
            {"user_id": owner, "item_id": f"i{n}", "timestamp": 1e9 + n}
            for n, owner in enumerate(owners)
        ],
    )
    assert trained_server.post("/users/merge", {"source": guest, "target": account}) == {
        "merged": 2
    }
    assert trained_server.post("/users/merge", {"source": guest, "target": account}) == {
        "merged": 0
    }
    assert trained_server.post("/users/merge", {"source": account, "target": account}) == {
        "merged": 0
    }
    assert (
        trained_server.get_stored_item_ids(guest),
        trained_server.get_stored_item_ids(account),
    ) == (
        [],
        ["i0", "i1", "i2", "i3"],
    )


def test_put_items_keeps_omitted_fields(trained_server):
    item = {
        "item_id": generate_unique_id("item"),
        "title": "<b>",
        "categories": ["x"],
        "attributes": {"a": [1]},
    }
    trained_server.put_items(item)
    trained_server.put_items({"item_id": item["item_id"], "available": False})
    assert trained_server.get(f"/items/{item['item_id']}") == {
        **item,
        "available": False,
        "blocked": False,
    }


@pytest.mark.parametrize(
    "invalid_field",
    [
        '"available": "no"',
        '"attributes": {"a": NaN}',
        '"title": "\\ud800"',
        '"price": 3',
        pytest.param('"attributes": {"a": %s}' % ("[" * 300 + "]" * 300), id="deep"),
        '"\\ud800": 1',
    ],
)
def test_one_invalid_item_changes_nothing(trained_server, invalid_field):
    item = generate_unique_id("item")
    response = trained_server.http.put(
        "/items", content=f'[{{"item_id": "{item}"}}, {{"item_id": 1, {invalid_field}}}]'
    )
    assert (response.status_code, response.json()["index"]) == (422, 1)
    assert trained_server.http.get(f"/items/{item}").status_code == 404


def test_json_lines_are_a_batch(trained_server):
    user = generate_unique_id()
    events = [{"user_id": user, "item_id": "}\n{"}, {"user_id": user, "item_id": 2, "value": 2.5}]
    lines = "\r\n\n".join(map(json.dumps, events)) + "\n"
    response = trained_server.http.post("/events", content=lines + '{"user_id": 1}')
    assert (response.status_code, response.json()["index"]) == (422, 2)
    assert trained_server.http.post("/events", content=lines).json() == {
        "accepted": 2,
        "duplicates": 0,
    }
    assert trained_server.http.post("/events", content=json.dumps(events[0], indent=1)).json()[
        "accepted"
    ]
    stored = trained_server.get(f"/users/{user}")["events"]
    assert [(e["item_id"], e["value"]) for e in stored] == [
        ("}\n{", None),
        ("2", 2.5),
        ("}\n{", None),
    ]


def test_json_lines_that_are_truncated_store_nothing(trained_server):
    user, before = (
        generate_unique_id(),
        trained_server.get_metric("requests_total", route="/events", status="400"),
    )
    line = json.dumps({"user_id": user, "item_id": "i1"}).encode() + b"\n"
    with socket.create_connection(("127.0.0.1", trained_server.port)) as connection:
        connection.sendall(
            b"POST /events HTTP/1.1\r\nhost: localhost\r\ncontent-length: 999\r\n\r\n" + 2 * line
        )
    wait_until(
        lambda: trained_server.get_metric("requests_total", route="/events", status="400") > before
    )
    assert trained_server.get_stored_item_ids(user) == []


def test_eight_digits_are_a_date_as_in_a_file(trained_server):
    user = trained_server.create_user("i1", timestamp=20240131)
    assert trained_server.get(f"/users/{user}")["events"][0]["timestamp"] == "2024-01-31T00:00:00Z"


def test_post_events_adds_up_the_lines_of_an_order_and_counts_a_different_copy(trained_server):
    user = generate_unique_id()
    line = {"user_id": user, "item_id": "i1", "type": "purchase", "order_id": 7, "currency": "usd"}
    lines = [line | {"value": 10}, line | {"value": 30, "quantity": 3}, line | {"item_id": "i2"}]
    conflict_count = trained_server.get("/activity")["conflicts"]

    assert trained_server.post("/events", lines) == {"accepted": 3, "duplicates": 0}
    assert trained_server.post("/events", lines) == {"accepted": 0, "duplicates": 3}
    assert trained_server.post("/events", lines[0]) == {
        "accepted": 0,
        "duplicates": 1,
        "conflicts": 1,
    }

    fields = "item_id", "order_id", "value", "quantity", "currency"
    assert [
        tuple(map(event.get, fields)) for event in trained_server.get(f"/users/{user}")["events"]
    ] == [
        ("i1", "7", 40, 4, "USD"),
        ("i2", "7", None, 1, "USD"),
    ]
    wait_until(lambda: trained_server.get("/activity")["conflicts"] > conflict_count)
    wait_until(lambda: trained_server.get_metric("conflicting_events_total"))


@pytest.mark.parametrize("new_item_ids", [[], ["i3"]])
def test_a_purchase_takes_the_order_id_of_its_duplicate(trained_server, new_item_ids):
    user = generate_unique_id()
    purchase = {"user_id": user, "item_id": "i1", "type": "buy", "value": 100, "timestamp": 1e9}
    line = purchase | {"order_id": "o", "quantity": 5}
    trained_server.post("/events", [purchase | {"item_id": "i2", "type": "impression"}, purchase])
    views = [{"user_id": user, "item_id": item_id} for item_id in new_item_ids]

    assert trained_server.post("/events", [line, *views]) == {
        "accepted": len(views),
        "duplicates": 1,
    }

    assert trained_server.post("/events", line | {"timestamp": 1e9 + 2}) == {
        "accepted": 0,
        "duplicates": 1,
    }
    stored = trained_server.get(f"/users/{user}")["events"][1]
    assert (stored["item_id"], stored["order_id"], stored["quantity"]) == ("i1", "o", 5)
    trained_server.post("/events", {"user_id": user, "type": "refund", "order_id": "o"})
    assert get_item_ids(trained_server.get(f"/recommend/{user}", seen="only")) == new_item_ids


@pytest.mark.parametrize("user_id", ["undefined", "null", "[object Object]"])
def test_a_placeholder_user_id_gets_422_in_an_event_and_a_merge(trained_server, user_id):
    for path, body in [
        ("/events", {"user_id": user_id, "item_id": "i1"}),
        ("/users/merge", {"source": user_id, "target": "ann"}),
        ("/users/merge", {"source": "ann", "target": user_id}),
    ]:
        assert trained_server.http.post(path, json=body).status_code == 422


def test_only_a_refund_with_an_order_id_may_omit_its_item(trained_server):
    user = trained_server.create_user("i1", "i2", type="purchase", order_id="o")
    refund = {"user_id": user, "type": "refund", "order_id": "o"}
    for invalid in (refund | {"type": "purchase"}, refund | {"order_id": None}):
        response = trained_server.http.post("/events", json=invalid)
        assert (response.status_code, response.json()["errors"][0]["field"]) == (422, "item_id")
    assert len(get_item_ids(trained_server.get(f"/recommend/{user}", seen="only"))) == 2

    assert trained_server.post("/events", refund) == {"accepted": 1, "duplicates": 0}

    assert trained_server.get_stored_item_ids(user) == ["i1", "i2", None]
    assert get_item_ids(trained_server.get(f"/recommend/{user}", seen="only")) == []


def test_delete_user_erases_merged_sessions_and_suppresses_a_retry(trained_server):
    session, account = generate_unique_id(), generate_unique_id()
    events = [{"user_id": user, "item_id": "i1", "timestamp": 1e9} for user in (session, account)]
    trained_server.post("/events", events)
    trained_server.post("/users/merge", {"source": session, "target": account})
    trained_server.post("/events", {"user_id": session, "item_id": "i2"})

    trained_server.http.delete(f"/users/{account}").raise_for_status()

    assert trained_server.post("/events", events) == {
        "accepted": 0,
        "duplicates": 0,
        "suppressed": 2,
    }
    wait_until(lambda: trained_server.get_metric("suppressed_events_total") >= 2)
    assert (
        trained_server.get_stored_item_ids(session)
        == trained_server.get_stored_item_ids(account)
        == []
    )
    assert trained_server.post("/events", {"user_id": account, "item_id": "i3"})["accepted"] == 1
