"""Routes behave as FastAPI's do, also on the fast path."""

import asyncio
import socket
from types import SimpleNamespace
from typing import Annotated
from urllib.parse import urljoin

import httpx
import pytest
from fastapi import APIRouter, Header
from fastapi.responses import StreamingResponse
from harness import wait_until

from nextitem.service.api import middleware
from nextitem.service.api.authentication import AccessLevel
from nextitem.service.api.routes.fast_path import register_fast_route
from nextitem.service.api.routes.parameters import ItemId, UserId, declare_access
from nextitem.service.metrics import Metrics
from nextitem.service.settings import Settings


@pytest.mark.parametrize("path", ["/", "/healthz", "/recommend/u", "/users/u", "/items/i1", "/no"])
def test_head_returns_the_headers_of_get_and_no_body(trained_server, path):
    get_response, head_response = trained_server.http.get(path), trained_server.http.head(path)
    assert (head_response.status_code, head_response.content) == (get_response.status_code, b"")
    for name in ("content-type", "cache-control"):
        assert head_response.headers.get(name) == get_response.headers.get(name)


def test_a_large_response_is_compressed_if_the_client_accepts_gzip(trained_server):
    for accepted_encoding, expected_encoding in (("gzip", "gzip"), ("identity", None)):
        response = trained_server.http.get(
            "/openapi.json", headers={"accept-encoding": accepted_encoding}
        )
        assert response.headers.get("content-encoding") == expected_encoding
        assert response.json()["info"]["title"] == "nextitem"


@pytest.mark.parametrize("forwarded_prefix", [None, "/recs/", "//other.example"])
def test_openapi_server_url_resolves_under_a_proxy_prefix(trained_server, forwarded_prefix):
    headers = {"x-forwarded-prefix": forwarded_prefix} if forwarded_prefix else {}
    [server] = trained_server.http.get("/openapi.json", headers=headers).json()["servers"]
    base_url = urljoin("https://shop.example/recs/openapi.json", server["url"])
    assert base_url.rstrip("/") == "https://shop.example/recs"


def test_every_api_route_returns_422_for_an_unknown_query_parameter(trained_server):
    for template, operations in trained_server.get("/openapi.json")["paths"].items():
        path = template.replace("{call}", "track").replace("{", "").replace("}", "")
        for method in operations:
            response = trained_server.http.request(method, path, params={"misspelt": 1})
            assert response.status_code == 422, (method, path)
            assert response.json()["errors"][0]["field"] == "misspelt"
    assert trained_server.http.get("/?utm_source=mail").status_code == 200
    assert trained_server.http.get("/stats?_=1").status_code == 200


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/stats?from=2027-01-01", "from"),
        ("/recommend/u?shelf=a&shelf=b", "shelf"),
        ("/trending?k=1&k=2", "k"),
        ("/items?limit=1&limit=2", "limit"),
    ],
)
def test_an_unknown_or_repeated_parameter_returns_422(trained_server, path, field):
    response = trained_server.http.get(path)
    assert (response.status_code, response.json()["errors"][0]["field"]) == (422, field)


def test_activity_shows_an_unknown_path_without_its_ids(trained_server):
    trained_server.http.post("/event")
    trained_server.http.get("/user/ada@example.com/events")
    expected = {("POST", "/event"), ("GET", "/user/*/events")}
    wait_until(
        lambda: (
            expected
            <= {
                (row["method"], row["route"]) for row in trained_server.get("/activity")["rejected"]
            }
        )
    )


def test_a_new_route_can_read_headers_stream_and_take_several_ids(monkeypatch):
    router, steps = APIRouter(), []

    @router.get("/a/{user_id}/b/{item_id}", **declare_access(AccessLevel.CLIENT))
    async def stream_ids(user_id: UserId, item_id: ItemId, colour: Annotated[str, Header()]):
        async def generate_chunks():
            for chunk in (user_id, item_id, colour):
                steps.append("generated")
                yield chunk

        return StreamingResponse(generate_chunks())

    @router.get("/c/{user_id}/d/{item_id}", **declare_access(AccessLevel.CLIENT))
    @register_fast_route
    async def join_ids(user_id: UserId, item_id: ItemId):
        return f"{user_id}{item_id}".encode()

    monkeypatch.setattr(middleware, "ROUTES", router.routes)
    app = middleware.RequestMiddleware(SimpleNamespace(settings=Settings(), metrics=Metrics(None)))

    async def call_app(scope, receive, send):
        async def record_send(message):
            steps.extend(["sent"] * bool(message.get("body")))
            await send(message)

        await app(scope, receive, record_send)

    async def get_text(path):
        headers = {"colour": "red", "accept-encoding": "identity"}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(call_app)) as client:
            return (await client.get(f"http://localhost{path}", headers=headers)).text

    assert asyncio.run(get_text("/a/x%2Fy/b/z")) == "x/yzred"
    assert steps == ["generated", "sent"] * 3
    assert asyncio.run(get_text("/c/x%2Fy/d/z")) == "x/yz"


def test_a_disconnect_before_a_file_response_logs_no_error(trained_server):
    def count_requests():
        return trained_server.get_metric("requests_total", route="/docs/{name}")

    initial_count = count_requests()
    for _ in range(10):
        with socket.create_connection(("127.0.0.1", trained_server.port)) as connection:
            connection.sendall(b"GET /docs/swagger-ui.css HTTP/1.1\r\nhost: localhost\r\n\r\n")
    wait_until(lambda: count_requests() == initial_count + 10)
    assert "Traceback" not in trained_server.log
