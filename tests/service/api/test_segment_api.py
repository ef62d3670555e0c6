"""Segment's HTTP API, called by Segment's own library and as its other clients do."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from harness import RedisServer, Server, generate_unique_id, get_item_ids, wait_until
from segment.analytics import Client

API_KEY, ADMIN_KEY, WRITE_KEY = "api:key", "admin-secret", "write-key"
ORDER = {
    "order_id": "17",
    "revenue": 28.3,
    "products": [
        {"product_id": "lantern", "price": 12.5, "quantity": 2},
        {"sku": 22423, "price": "1.1", "quantity": 3},
    ],
}


@pytest.fixture(scope="module")
def dedicated_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("segment")) as server:
        yield server


@pytest.fixture(scope="module")
def server(dedicated_redis, tmp_path_factory):
    home = tmp_path_factory.mktemp("segment") / "home"
    with Server(
        home,
        redis_url=dedicated_redis.url,
        api_key=API_KEY,
        admin_key=ADMIN_KEY,
        write_key=WRITE_KEY,
    ) as server:
        server.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        yield server


@contextmanager
def open_client(server, **options):
    errors = []
    client = Client(
        API_KEY,
        host=server.url,
        proxies={"no_proxy": "127.0.0.1"},
        upload_interval=0.05,
        on_error=lambda error, _: errors.append(error),
        **options,
    )
    try:
        yield client
        client.flush()
    finally:
        client.join()
    assert not errors


def build_view(item, user=None, **fields):
    message = {"type": "track", "event": "Product Viewed", "properties": {"product_id": item}}
    return {**message, "userId": user, **fields}


def post_batch(server, *messages, key=API_KEY):
    response = server.http.post("/v1/batch", json={"batch": messages}, auth=(key, ""))
    return response.raise_for_status().json()


def get_events(server, user):
    return server.get(f"/users/{user}")["events"]


@pytest.mark.parametrize("gzip", [False, True])
def test_the_python_client_sends_a_view_a_login_and_an_order(server, gzip):
    guest, user = generate_unique_id(), generate_unique_id()
    with open_client(server, gzip=gzip) as client:
        client.page(anonymous_id=guest, name="Home")
        product = {"product_id": "lantern", "price": 12.5}
        view_time = datetime(2026, 3, 1, tzinfo=UTC)
        client.track(None, "Product Viewed", product, anonymous_id=guest, timestamp=view_time)
        client.identify(user, {"name": "Ada"}, anonymous_id=guest)
        client.group(user, "a-team")
        for _ in range(2):
            client.track(user, "Order Completed", ORDER, message_id="sent-twice")
    viewed, *bought = get_events(server, user)
    assert [(e["item_id"], e["type"], e["value"]) for e in (viewed, *bought)] == [
        ("lantern", "Product Viewed", None),
        ("lantern", "Order Completed", 25),
        ("22423", "Order Completed", 3.3),
    ]
    assert viewed["timestamp"] == "2026-03-01T00:00:00Z"
    assert bought[0]["timestamp"] == bought[1]["timestamp"]
    assert get_events(server, guest) == []


def test_the_python_client_loses_nothing_during_a_redis_outage(server, dedicated_redis, caplog):
    caplog.set_level(logging.CRITICAL, "segment")
    user, initial_count = (
        generate_unique_id(),
        server.get_metric("requests_total", route="/v1/batch", status="503"),
    )
    dedicated_redis.kill()
    with open_client(server) as client:
        try:
            for number in range(150):
                client.track(user, "Product Viewed", {"product_id": number})
            wait_until(
                lambda: (
                    server.get_metric("requests_total", route="/v1/batch", status="503")
                    > initial_count
                )
            )
        finally:
            dedicated_redis.start()
    assert sorted(map(int, server.get_stored_item_ids(user))) == list(range(150))
    wait_until(lambda: 503 in [row["status"] for row in server.get("/activity")["rejected"]])


def test_an_invalid_message_is_skipped_and_the_rest_of_its_batch_is_stored(server):
    user = generate_unique_id()
    invalid_messages = [
        None,
        build_view("i1"),
        build_view("i1", user, timestamp="yesterday"),
        build_view("x" * 257, user),
        build_view("\ud83d", user),
        {"type": "alias", "userId": user},
    ]
    malformed_context = build_view(
        "i2", user, context={"title": "cut \ud83d", "ratio": float("nan"), "n": "HUGE"}
    )
    batch = [
        build_view("i1", user),
        *invalid_messages,
        malformed_context,
        {"type": "track", "event": "Signed Up", "userId": user},
    ]
    body = json.dumps({"batch": batch}).replace('"HUGE"', "9" * 5_000).encode()
    response = server.http.post("/v1/batch", content=body.replace(b"cut", b"\xff")).json()
    assert (response["accepted"], response["rejected"], response["without_product"]) == (2, 6, 1)
    assert [(error["index"], error["field"]) for error in response["errors"]] == list(
        enumerate(["message", "userId", "timestamp", "product_id", "product_id", "previousId"], 1)
    )
    assert server.get_stored_item_ids(user) == ["i1", "i2"]
    single_response = server.http.post("/v1/track", json=invalid_messages[1])
    assert (single_response.status_code, single_response.json()["errors"][0]["field"]) == (
        422,
        "userId",
    )


def test_the_lines_of_an_order_without_a_timestamp_share_one(server):
    user = generate_unique_id()
    order = {"event": "Order Completed", "userId": user, "properties": ORDER}
    post_batch(server, order, build_view("i1", user))
    first, second, third = (event["timestamp"] for event in get_events(server, user))
    assert first == second != third


def test_the_key_is_accepted_in_a_header_or_the_body(server):
    message = build_view("i1", generate_unique_id())

    def get_status(path, body, **options):
        return httpx.post(
            server.url + path, json=body, trust_env=False, verify=False, **options
        ).status_code

    for path, body in (("/v1/batch", {"batch": [message]}), ("/v1/t", message)):
        assert get_status(path, body, auth=(API_KEY, "")) == 200
        assert get_status(path, {**body, "writeKey": API_KEY}) == 200
        assert get_status(path, body, headers={"authorization": f"Bearer {API_KEY}"}) == 200
        assert get_status(path, body) == 401
        assert get_status(path, body, auth=("wrong", "")) == 401
        assert get_status(path, body, headers={"authorization": "Basic ="}) == 401
        assert get_status(path, {**body, "writeKey": "wrong"}) == 401
    assert len(server.get_stored_item_ids(message["userId"])) == 6
    assert get_status("/events", [], auth=(API_KEY, "")) == 401
    assert get_status("/v1/other", message, auth=(API_KEY, "")) == 404


@pytest.mark.parametrize("call", ["identify", "alias"])
def test_the_api_key_merges_only_a_source_whose_events_are_all_anonymous(server, call):
    def merge_users(source, target, key=API_KEY):
        source_key = "previousId" if call == "alias" else "anonymousId"
        return post_batch(server, {"type": call, source_key: source, "userId": target}, key=key)[
            "merged"
        ]

    guest, known, posted, logged_in, other_user = (generate_unique_id() for _ in range(5))
    post_batch(
        server,
        build_view("i1", anonymousId=guest),
        build_view("i2", known),
        build_view("i3", anonymousId=known),
    )
    server.post("/events", {"user_id": posted, "item_id": "i4"})
    assert [merge_users(guest, logged_in), merge_users(guest, logged_in)] == [1, 0]
    assert [merge_users(source, other_user) for source in (known, posted, logged_in)] == [0, 0, 0]
    assert (server.get_stored_item_ids(other_user), server.get_stored_item_ids(logged_in)) == (
        [],
        ["i1"],
    )
    assert merge_users(known, logged_in, ADMIN_KEY) == 2


def build_track(name, user_id, properties, **fields):
    return {"type": "track", "event": name, "userId": user_id, "properties": properties, **fields}


def test_a_partial_refund_keeps_the_purchase_and_an_order_refund_removes_it(server):
    user_id, item_id, shelf = (generate_unique_id() for _ in range(3))
    server.put_items({"item_id": item_id})
    server.http.put(f"/shelves/{shelf}", json={}).raise_for_status()
    body = {"user_id": user_id, "candidates": [item_id], "shelf": shelf}
    recommendation_id = server.post("/recommend", body)["recommendation_id"]

    def send_and_read_state(name, **properties):
        post_batch(server, build_track(name, user_id, {"order_id": "o1", **properties}))
        [row] = [row for row in server.get("/stats")["shelves"] if row["shelf"] == shelf]
        return row["revenue"], get_item_ids(server.get(f"/recommend/{user_id}", seen="only"))

    line = {"product_id": item_id, "price": 20, "recommendation_id": recommendation_id}
    purchased, returned = [{**line, "quantity": 5}], [{"product_id": item_id, "quantity": 1}]
    assert send_and_read_state("Order Completed", products=purchased) == (100, [item_id])
    assert send_and_read_state("Order Refunded", products=returned) == (80, [item_id])
    assert send_and_read_state("Order Refunded") == (0, [])


def test_a_one_star_review_hides_the_item_and_an_impression_is_not_feedback(server):
    user_id = generate_unique_id()
    post_batch(
        server,
        build_view("kept", user_id),
        build_view("reviewed", user_id),
        build_track("Product Reviewed", user_id, {"product_id": "reviewed", "rating": "1"}),
        build_track("Product Impression", user_id, {"product_id": "shown"}),
        build_track("Return Requested", user_id, {"product_id": "returned"}),
    )
    server.put_items(*({"item_id": name} for name in ("kept", "reviewed", "shown", "returned")))
    assert get_item_ids(server.get(f"/recommend/{user_id}", seen="only")) == ["kept"]


@pytest.mark.parametrize("skew_days", [-400, 2])
@pytest.mark.parametrize("message_id", ["m1", None])
def test_sent_at_corrects_a_wrong_clock_and_a_retry_is_a_duplicate(server, skew_days, message_id):
    user_id, now = generate_unique_id(), datetime.now(UTC)
    sent_at = now + timedelta(days=skew_days)
    timestamp = (sent_at - timedelta(hours=1)).isoformat()
    message = build_view("i1", user_id, timestamp=timestamp, messageId=message_id)
    batch = {"batch": [message], "sentAt": sent_at.isoformat()}
    assert server.post("/v1/batch", batch)["accepted"] == 1
    assert server.post("/v1/batch", batch)["duplicates"] == 1
    assert server.post("/v1/track", {**message, "sentAt": sent_at.isoformat()})["duplicates"] == 1
    [event] = get_events(server, user_id)
    event_age = now - datetime.fromisoformat(event["timestamp"])
    assert event_age.total_seconds() == pytest.approx(3600, abs=30)


def test_a_product_with_two_ids_is_stored_under_the_catalogues(server):
    user_id = generate_unique_id()
    server.put_items({"item_id": "SKU-1"})
    products = [{"product_id": "507f", "sku": "SKU-1"}, {"product_id": "508a", "sku": "SKU-2"}]
    post_batch(server, build_track("Order Completed", user_id, {"products": products}))
    assert server.get_stored_item_ids(user_id) == ["SKU-1", "508a"]


def test_activity_names_an_order_whose_products_have_no_id(server):
    properties = {"products": [{"productCode": "a"}]}
    post_batch(server, build_track("Order Completed", generate_unique_id(), properties))
    expected = "Order Completed: properties.products[] has no product_id or sku"
    wait_until(lambda: expected in [row["detail"] for row in server.get("/activity")["warnings"]])


def test_the_write_key_stores_calls_under_the_anonymous_id_and_never_merges(server):
    visitor_id, account_id = generate_unique_id(), server.create_user("i0")
    response = post_batch(
        server,
        build_view("i1", account_id, anonymousId=visitor_id),
        build_view("i2", account_id),
        build_view("i3", anonymousId=account_id),
        build_track("Order Completed", None, ORDER, anonymousId=visitor_id),
        {"type": "identify", "anonymousId": visitor_id, "userId": account_id},
        {"type": "alias", "previousId": visitor_id, "anonymousId": "a", "userId": account_id},
        key=WRITE_KEY,
    )
    assert response == {"success": True}
    assert server.get_stored_item_ids(visitor_id) == ["i1"]
    assert server.get_stored_item_ids(account_id) == ["i0"]
    order = build_track("Order Completed", None, ORDER, anonymousId=visitor_id)
    assert server.http.post("/v1/t", json=order, auth=(WRITE_KEY, "")).status_code == 403


def test_a_token_stores_calls_under_its_user_and_never_merges(server):
    user_id, other_id, visitor_id = (generate_unique_id() for _ in range(3))
    post_batch(server, build_view("i0", anonymousId=visitor_id))
    response = post_batch(
        server,
        build_view("i1", user_id),
        build_view("i2", anonymousId=visitor_id),
        build_view("i3", other_id),
        build_track("Order Refunded", user_id, {"order_id": "17"}),
        {"type": "identify", "anonymousId": visitor_id, "userId": user_id},
        key=server.post("/tokens", {"user_id": user_id})["token"],
    )
    assert [(error["index"], error["field"]) for error in response["errors"]] == [
        (2, "user_id"),
        (3, "type"),
    ]
    stored = [server.get_stored_item_ids(name) for name in (user_id, other_id, visitor_id)]
    assert stored == [["i1", "i2"], [], ["i0"]]


@pytest.mark.parametrize(
    ("key", "expected_status"), [(WRITE_KEY, 200), ("wrong", 401), (API_KEY, 403), (ADMIN_KEY, 403)]
)
def test_browser_sdk_routes_accept_only_a_publishable_key(server, key, expected_status):
    for response in (
        server.http.get(f"/v1/projects/{key}/settings"),
        server.http.get("/sourceConfig/", params={"p": "npm", "writeKey": key}),
        server.http.post("/beacon/v1/batch", params={"writeKey": key}, json={"batch": []}),
    ):
        assert response.status_code == expected_status


def test_a_batch_of_240000_products_is_stored_while_lists_stay_healthy(server):
    properties = {"products": [{"id": number} for number in range(1_000)]}
    batch = [
        build_track("Product List Viewed", generate_unique_id(), properties) for _ in range(240)
    ]
    with ThreadPoolExecutor(1) as pool:
        upload, responses = pool.submit(post_batch, server, *batch), []
        while not upload.done():
            responses.append(server.get("/recommend/ada"))
    assert upload.result()["accepted"] == 240_000
    assert len(responses) > 10 and not any("degraded" in response for response in responses)
