import gzip
import json
import signal
import socket
from contextlib import ExitStack, contextmanager

import pytest
from harness import generate_unique_id, get_item_ids, wait_until
from prometheus_client.parser import text_string_to_metric_families

from nextitem.service.api.admission import MAX_BODY_BYTES, MAX_JSON_VALUES

EVENT = {"user_id": "u", "item_id": "i1"}
LIST_REQUEST = b"GET /recommend/u HTTP/1.1\r\nhost: localhost\r\n\r\n"
FINAL_REQUEST = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"


def build_post_header(path, body_bytes):
    return b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (path, body_bytes)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "expected_detail"),
    [
        ("GET", "/recommend/u?k=501", None, 422, "k: "),
        ("GET", "/recommend/u?k=0", None, 422, "k: "),
        ("GET", "/recommend/u?category=", None, 422, "category[0]: "),
        ("GET", "/recommend/u?seen=maybe", None, 422, "'include'"),
        ("GET", "/recommend/u?categories=red", None, 422, "write category"),
        ("GET", "/recommend/u?cursor=%C3%A9", None, 422, "cursor: "),
        ("GET", "/recommend/u?exclude=%FF", None, 422, "UTF-8"),
        ("GET", "/recommend/%FF", None, 422, "user_id: "),
        ("GET", "/users/" + "x" * 257, None, 422, "user_id: "),
        ("GET", "/similar/a/b", None, 404, "%2F"),
        ("GET", "/console/..%2Fsettings.py", None, 404, "no such file"),
        ("PATCH", "/users/u", None, 405, "DELETE, GET, HEAD"),
        ("POST", "/events", {"user_id": "u"}, 422, "item_id: "),
        ("POST", "/events", {"userId": "u", "itemId": "i"}, 422, "userId, itemId"),
        ("POST", "/events", [EVENT] * 10_001, 422, "10000"),
        ("POST", "/events", [0] * (MAX_JSON_VALUES + 1), 413, "JSON values"),
        ("POST", "/events", dict.fromkeys(range(2_000)), 422, "fields are unknown"),
        ("POST", "/recommend?category=red", {}, 422, "Put it in the body"),
        ("GET", "/recommend/u?candidates=i1", None, 422, "POST /recommend"),
        ("POST", "/recommend", {"k": True}, 422, "k: "),
        ("POST", "/recommend", {"history": ["i1"] * 10_001}, 422, "history: "),
        ("POST", "/recommend", {"candidates": ["i1"] * 1_001}, 422, "candidates: "),
        ("POST", "/users/merge", {"source": "a"}, 422, "target: "),
        ("PUT", "/items", [{"item_id": 1, "attributes": {"a": "x" * 70_000}}], 422, "attributes: "),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_invalid_request_returns_a_problem_that_names_the_field(
    trained_server, method, path, body, status, expected_detail
):
    response = trained_server.http.request(method, path, json=body)
    assert response.status_code == response.json()["status"] == status
    assert response.headers["content-type"] == "application/problem+json"
    assert expected_detail in response.json()["detail"]


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[" * 100_000, b"null"], ids=range(5))
def test_a_malformed_body_returns_422(trained_server, body):
    for method, path in (("POST", "/events"), ("POST", "/recommend"), ("PUT", "/items")):
        response = trained_server.http.request(method, path, content=body)
        assert (response.status_code, response.json()["errors"][0]["field"]) == (422, "body")


def test_requests_at_the_limits_succeed(trained_server):
    user_id = generate_unique_id()
    assert (
        trained_server.post("/events", [{**EVENT, "user_id": user_id}] * 10_000)["accepted"]
        == 10_000
    )
    item_ids = [f"{n:0256}" for n in range(10_000)]
    body = {
        "user_id": user_id,
        "history": item_ids,
        "exclude": item_ids[500:],
        "candidates": item_ids[:1000],
    }
    assert (
        get_item_ids(trained_server.post("/recommend", {**body, "k": 500, "seen": "include"}))
        == item_ids[:500]
    )
    assert trained_server.get(f"/recommend/{user_id}", _="cache buster")["source"] == "model"


def test_a_byte_order_mark_and_null_lists_are_accepted(trained_server):
    body = json.dumps(dict.fromkeys(["history", "category", "exclude", "candidates"]))
    assert (
        len(
            get_item_ids(
                trained_server.http.post("/recommend", content=body.encode("utf-8-sig")).json()
            )
        )
        == 10
    )


def test_a_large_content_length_returns_413_before_the_body_is_sent(trained_server):
    header = build_post_header(b"/events", MAX_BODY_BYTES + 1)
    assert trained_server.send_raw_request(header).startswith(b"HTTP/1.1 413")


def test_a_large_chunked_body_returns_413(trained_server):
    assert (
        trained_server.http.put("/items", content=(b" " * 2**20 for _ in range(17))).status_code
        == 413
    )


def test_an_oversized_header_returns_413(trained_server):
    for prefix in (b"GET /", b"GET / HTTP/1.1\r\ncookie: "):
        assert trained_server.send_raw_request(prefix + b"x" * 66_000).startswith(b"HTTP/1.1 413")
    assert b"application/problem+json" in trained_server.send_raw_request(
        b"GET /a b HTTP/1.1\r\n\r\n"
    )


@pytest.mark.parametrize(
    "upgrade_header", [b"Upgrade: h2c", b"upgrade: h2c", b"UPGRADE:h2c, websocket"]
)
def test_an_upgrade_header_is_ignored_and_the_body_is_read(trained_server, upgrade_header):
    header = (
        b"POST /events HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\n%b\r\n"
        % upgrade_header
    )
    header += b"content-length: 2\r\n\r\n"
    responses = trained_server.send_raw_request(
        2 * (header + b"[]") + FINAL_REQUEST,
        read_until_close=True,
    )
    assert responses.count(b"HTTP/1.1 200") == 3
    assert trained_server.send_raw_request(
        b"CONNECT localhost:1 HTTP/1.1\r\nhost: localhost\r\n\r\n"
    ).startswith(b"HTTP/1.1 400")


def test_separators_in_strings_do_not_count_as_json_values(trained_server):
    events = [{"user_id": "commas", "item_id": "i1", "type": 'a\\", [{' * 20}] * 10_000
    response = trained_server.http.post("/events", json=[*events[1:], {}])
    assert (response.status_code, response.json()["index"]) == (422, 9_999)
    items = [{"item_id": "commas", "title": "a, " * 50}] * 10_000
    assert trained_server.http.put("/items", json=items).json() == {"updated": 10_000}
    trained_server.http.delete("/items/commas")


def test_a_gzip_body_is_accepted_and_limited_after_decompression(trained_server):
    def post_encoded(path, content, encoding="gzip"):
        return trained_server.http.post(
            path, content=content, headers={"content-encoding": encoding}
        )

    compressed = gzip.compress(json.dumps([{**EVENT, "user_id": generate_unique_id()}]).encode())
    assert post_encoded("/events", compressed).json()["accepted"] == 1
    assert (
        post_encoded("/users/merge", gzip.compress(b'{"source": 1, "target": 1}')).status_code
        == 200
    )
    assert post_encoded("/events", gzip.compress(b" " * 2**20) * 1_000).status_code == 413
    for corrupt_body in (compressed[:-6], compressed[:12] + b"\xff" * 30, b"[]"):
        assert "gzip" in post_encoded("/events", corrupt_body).json()["detail"]
    assert post_encoded("/events", compressed, "br").status_code == 415


@pytest.fixture(scope="module")
def low_capacity_server(create_service, models):
    with create_service(models.home, max_pending=20) as server:
        yield server


def send_request(stack, server, request):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))
    connection.sendall(request)
    return connection


@contextmanager
def suspend_process(server):
    """Makes the requests that are sent inside the block arrive at once."""
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_burst_of_connections_beyond_max_pending_gets_503(low_capacity_server):
    with ExitStack() as stack:
        with suspend_process(low_capacity_server):
            connections = [
                send_request(stack, low_capacity_server, LIST_REQUEST) for _ in range(120)
            ]
        assert {connection.recv(12) for connection in connections} == {
            b"HTTP/1.1 200",
            b"HTTP/1.1 503",
        }


def test_overload_returns_503_while_health_checks_pass(low_capacity_server):
    with ExitStack() as stack:
        for _ in range(20):
            send_request(stack, low_capacity_server, build_post_header(b"/events", 50))
        wait_until(lambda: low_capacity_server.http.get("/recommend/u").status_code == 503)
        assert low_capacity_server.http.post("/events", json=EVENT).headers["retry-after"] == "1"
        for path in ("/healthz", "/readyz", "/metrics"):
            assert low_capacity_server.http.get(path).status_code == 200
    wait_until(lambda: low_capacity_server.http.get("/recommend/u").status_code == 200)


def test_a_list_is_served_before_earlier_explanations_finish(trained_server):
    history = [f"i{n}" for n in range(40)]
    body = json.dumps({"history": history, "k": 500, "explain": True, "seen": "include"}).encode()
    slow_request = build_post_header(b"/recommend", len(body)) + body
    trained_server.post("/recommend", {})  # so that the metric has this label
    labels = {"route": "/recommend", "status": "200"}
    initial_count = trained_server.get_metric("requests_total", **labels)
    with ExitStack() as stack:
        with suspend_process(trained_server):
            slow_connections = [
                send_request(stack, trained_server, slow_request) for _ in range(120)
            ]
            connection = send_request(
                stack, trained_server, LIST_REQUEST + b"GET /metrics HTTP/1.0\r\n\r\n"
            )
        responses = stack.enter_context(connection.makefile()).read()
        assert {slow.recv(12) for slow in slow_connections} == {b"HTTP/1.1 200"}
    assert '"source":"trending"' in responses
    [count_at_response] = [
        sample.value
        for family in text_string_to_metric_families(responses.rpartition("\n\n")[2])
        for sample in family.samples
        if sample.name == "nextitem_requests_total" and labels.items() <= sample.labels.items()
    ]
    assert initial_count <= count_at_response < initial_count + 120


@pytest.fixture(scope="module")
def keyed_server(create_service, tmp_path_factory):
    home = tmp_path_factory.mktemp("keyed") / "home"
    with create_service(home, api_key="client-secret") as server:
        yield server


@pytest.mark.parametrize(("upload_count", "sent_bytes"), [(8, MAX_BODY_BYTES - 1), (600, 0)])
def test_stalled_uploads_without_a_key_block_no_other_caller(
    keyed_server, upload_count, sent_bytes
):
    request = build_post_header(b"/v1/batch", MAX_BODY_BYTES) + b" " * sent_bytes
    headers = {"authorization": "Bearer client-secret"}
    with ExitStack() as stack:
        uploads = [send_request(stack, keyed_server, request) for _ in range(upload_count)]
        assert uploads[0].recv(12) == b"HTTP/1.1 503"
        http = keyed_server.http
        assert http.get("/recommend/u", headers=headers).status_code == 200
        assert http.post("/events", json=EVENT, headers=headers).status_code == 200
        key_in_body = {"batch": [], "writeKey": "client-secret"}
        assert http.post("/v1/batch", json=key_in_body).status_code == 200
