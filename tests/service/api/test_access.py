import subprocess
import time

import pytest
from harness import NEXTITEM, build_environment, generate_unique_id, get_item_ids
from hypothesis import given, settings
from hypothesis import strategies as st

from nextitem.errors import UserError
from nextitem.service.api.authentication import AccessLevel, Authenticator
from nextitem.service.api.tokens import sign_token, verify_token
from nextitem.service.problems import ProblemError
from nextitem.service.settings import Settings

API_KEY, ADMIN_KEY, WRITE_KEY = "client-secret", "admin-secret", "write-secret"
SHOP_ORIGIN = "https://shop.example"
EVENT = {"user_id": "u", "item_id": "i"}
CLIENT_REQUESTS = [
    ("GET", "/recommend/u", None),
    ("GET", "/similar/i", None),
    ("POST", "/recommend", {"history": ["i"], "explain": True}),
    ("GET", "/recommend/u?seen=only", None),
    ("GET", "/together?item=i&user_id=u", None),
    ("GET", "/trending?explain=true", None),
    ("POST", "/pages", {"user_id": "u", "lists": [{}]}),
    ("GET", "/items/i", None),
    ("POST", "/tokens", {"user_id": "u"}),
    ("GET", "/metrics", None),
]
ADMIN_REQUESTS = [
    ("PUT", "/items", [{"item_id": "j"}]),
    ("DELETE", "/items/j", None),
    ("GET", "/users/u", None),
    ("DELETE", "/users/v", None),
    ("POST", "/users/merge", {"source": "v", "target": "w"}),
    ("GET", "/recommend/u?explain=true", None),
    ("GET", "/similar/i?explain=true&user_id=u", None),
    ("POST", "/recommend", {"user_id": "u", "explain": True}),
    ("POST", "/console/preview", {}),
    ("GET", "/items?q=i", None),
    ("GET", "/models", None),
    ("GET", "/stats", None),
    ("PUT", "/shelves/why", {"explain": True}),
    ("GET", "/shelves/why", None),
    ("GET", "/shelves", None),
    ("DELETE", "/shelves/gone", None),
    ("GET", "/together?item=i&explain=true&user_id=u", None),
    ("GET", "/trending?fields=price,cost", None),
    ("GET", "/trending?filter=cost<5", None),
    ("GET", "/trending?distinct=cost", None),
    ("POST", "/pages", {"lists": [{}, {"fields": "cost"}]}),
    ("POST", "/pages", {"user_id": "u", "lists": [{"explain": True}]}),
]


@pytest.fixture(scope="module")
def server(create_service, tmp_path_factory):
    home = tmp_path_factory.mktemp("access") / "home"
    keys = {"api_key": API_KEY, "admin_key": ADMIN_KEY, "write_key": WRITE_KEY}
    with create_service(home, **keys, cors_origins=SHOP_ORIGIN + "/") as server:
        server.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        attributes = {"price": 9, "cost": 4, "supplier": {"name": "Oak", "cost": 3}}
        server.put_items(*({"item_id": name, "attributes": attributes} for name in "hik"))
        server.create_user(*"hik")
        shelf = {"seen": "include", "fields": "price,cost,supplier", "filter": "cost<5"}
        server.http.put("/shelves/home", json=shelf).raise_for_status()
        yield server


def send_request(server, key, method, path, body=None):
    headers = {"authorization": f"Bearer {key}" if key else ""}
    return server.http.request(method, path, json=body, headers=headers)


def get_statuses(server, key, requests):
    return {send_request(server, key, *request).status_code for request in requests}


def create_token(server, user_id):
    return send_request(server, API_KEY, "POST", "/tokens", {"user_id": user_id}).json()["token"]


def test_each_credential_opens_only_its_routes_and_is_not_logged(server):
    all_requests = CLIENT_REQUESTS + ADMIN_REQUESTS
    assert get_statuses(server, None, [*all_requests, ("POST", "/events", EVENT)]) == {401}
    assert get_statuses(server, "wrong-secret", all_requests) == {401}
    assert get_statuses(server, WRITE_KEY, all_requests) == {403}
    assert get_statuses(server, create_token(server, "u"), all_requests) == {403}
    assert get_statuses(server, API_KEY, [*CLIENT_REQUESTS, ("POST", "/events", EVENT)]) == {200}
    assert get_statuses(server, API_KEY, ADMIN_REQUESTS) == {403}
    assert get_statuses(server, ADMIN_KEY, all_requests) == {200, 204}
    public_requests = [("GET", path) for path in ("/healthz", "/readyz", "/docs", "/openapi.json")]
    assert get_statuses(server, None, [*public_requests, ("HEAD", "/healthz")]) == {200}
    assert "secret" not in server.log


def test_a_shelf_returns_cost_fields_only_to_the_admin_key(server):
    def get_attributes(key):
        response = send_request(server, key, "GET", "/trending?shelf=home")
        return response.json()["items"][0]["attributes"]

    assert get_attributes(ADMIN_KEY)["cost"] == 4
    for key in (API_KEY, create_token(server, "u")):
        assert get_attributes(key) == {"price": 9, "supplier": {"name": "Oak"}}


def test_the_write_key_stores_anonymous_events_and_returns_no_counts(server):
    visitor_id, account_id = generate_unique_id(), server.create_user("h")
    events = [{"user_id": user_id, "item_id": "i"} for user_id in (visitor_id, account_id)]
    assert send_request(server, WRITE_KEY, "POST", "/events", events).json() == {"success": True}
    assert server.get_stored_item_ids(account_id) == ["h"]
    warnings = send_request(server, ADMIN_KEY, "GET", "/activity").json()["warnings"]
    assert "not_anonymous" in [warning["code"] for warning in warnings]
    login = {"anonymousId": visitor_id, "userId": account_id}
    assert send_request(server, API_KEY, "POST", "/v1/identify", login).json()["merged"] == 1
    assert server.get_stored_item_ids(account_id) == ["h", "i"]


@pytest.mark.parametrize("event_type", ["purchase", "Order Completed", "refund"])
def test_browser_credentials_cannot_post_purchases_or_refunds(server, event_type):
    user_id = generate_unique_id()
    view = {"user_id": user_id, "item_id": "i"}
    events = [view, {**view, "type": event_type, "value": 100}]
    for key in (WRITE_KEY, create_token(server, user_id)):
        assert send_request(server, key, "POST", "/events", events).status_code == 403
    assert server.get_stored_item_ids(user_id) == []


def test_browser_credentials_get_413_for_a_body_over_1_mib(server):
    body = {"batch": [], "padding": "x" * 2**20}
    assert send_request(server, API_KEY, "POST", "/v1/batch", body).status_code == 200
    assert send_request(server, WRITE_KEY, "POST", "/v1/batch", body).status_code == 413


def test_a_token_posts_only_its_users_events(server):
    user_id, other_id = generate_unique_id(), generate_unique_id()
    token, event = create_token(server, user_id), {"user_id": user_id, "item_id": "i"}
    assert send_request(server, token, "POST", "/events", event).json()["accepted"] == 1
    events = [event, {**event, "user_id": other_id}]
    assert send_request(server, token, "POST", "/events", events).status_code == 403
    assert server.get_stored_item_ids(user_id) == ["i"]
    assert server.get_stored_item_ids(other_id) == []


def test_a_token_gets_its_users_lists_through_a_shelf(server):
    user_id = server.create_user("k", type="dislike")
    token = create_token(server, user_id)
    for request in [
        ("GET", f"/recommend/{user_id}?shelf=home"),
        ("GET", "/trending?shelf=home"),
        ("GET", f"/together?item=h&user_id={user_id}&shelf=home"),
        ("GET", "/similar/h?shelf=home"),
        ("POST", "/recommend", {"shelf": "home", "similar_to": "h"}),
    ]:
        item_ids = get_item_ids(send_request(server, token, *request).raise_for_status().json())
        assert "i" in item_ids and "k" not in item_ids
    page = send_request(server, token, "POST", "/pages", {"lists": [{"shelf": "home"}]}).json()
    assert "k" not in get_item_ids(page["lists"][0])


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        ("GET", "/recommend/other?shelf=home", None, "user_id"),
        ("GET", "/trending?shelf=home&user_id=other", None, "user_id"),
        ("GET", "/recommend/u", None, "shelf"),
        ("GET", "/recommend/u?shelf=home&k=10", None, "k"),
        ("GET", "/recommend/u?shelf=home&seen=only", None, "seen"),
        ("GET", "/similar/i?shelf=home&fields=price", None, "fields"),
        ("POST", "/recommend", {"shelf": "home", "user_id": "other"}, "user_id"),
        ("POST", "/recommend", {"shelf": "home", "candidates": ["i"]}, "candidates"),
        ("POST", "/pages", {"user_id": "other", "lists": [{"shelf": "home"}]}, "user_id"),
        ("POST", "/pages", {"lists": [{"shelf": "home"}, {"shelf": "home", "k": 3}]}, "k"),
    ],
)
def test_a_token_gets_403_for_other_users_and_options(server, method, path, body, field):
    response = send_request(server, create_token(server, "u"), method, path, body)
    assert (response.status_code, response.json()["detail"].split(":")[0]) == (403, field)


def test_an_expired_altered_or_foreign_token_gets_401(server):
    token, other_token = create_token(server, "u"), create_token(server, "v")
    now = int(time.time())
    for invalid_token in (
        sign_token(Settings(api_key=API_KEY), "u", now - 1),
        sign_token(Settings(api_key="rotated"), "u", now + 60),
        sign_token(Settings(), "u", now + 60),
        token.rpartition(".")[0] + "." + other_token.rpartition(".")[2],
        token[:-1],
    ):
        assert send_request(server, invalid_token, "POST", "/events", EVENT).status_code == 401


@pytest.mark.parametrize(
    "body", [{}, {"user_id": "undefined"}, *({"user_id": "u", "ttl_seconds": n} for n in (0, 1e9))]
)
def test_post_tokens_returns_422_for_an_invalid_body(server, body):
    assert send_request(server, API_KEY, "POST", "/tokens", body).status_code == 422


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.text(min_size=1, max_size=256))
def test_verify_token_returns_the_signed_user_id(user_id):
    keys = Settings(api_key=API_KEY)
    assert verify_token(keys, sign_token(keys, user_id, 2**40).encode()) == user_id


def test_cors_allows_only_the_listed_origins(server):
    for origin, expected in ((SHOP_ORIGIN, SHOP_ORIGIN), ("https://other.example", None)):
        for method in ("OPTIONS", "POST"):
            response = server.http.request(method, "/events", headers={"origin": origin})
            assert response.headers.get("access-control-allow-origin") == expected
    preflight = server.http.options("/events", headers={"origin": SHOP_ORIGIN})
    assert preflight.status_code == 204
    assert "authorization" in preflight.headers["access-control-allow-headers"]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example", "content-type": "text/plain"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "rebound.example:8000"},
        {"host": "rebound.example:8000", "origin": "http://rebound.example:8000"},
        {"host": "localhost.rebound.example"},
        {"x-forwarded-for": "203.0.113.7"},
        {"forwarded": "for=203.0.113.7"},
        {"x-real-ip": "203.0.113.7"},
    ],
)
def test_without_keys_cross_site_and_proxied_requests_get_403(trained_server, headers):
    user_id = generate_unique_id()
    event = {**EVENT, "user_id": user_id}
    message = {"event": "Product Viewed", "userId": user_id, "properties": {"sku": "i"}}
    assert trained_server.http.post("/events", json=event, headers=headers).status_code == 403
    assert trained_server.http.post("/v1/track", json=message, headers=headers).status_code == 403
    assert trained_server.http.get(f"/users/{user_id}", headers=headers).status_code == 403
    assert trained_server.get_stored_item_ids(user_id) == []


def test_without_keys_local_requests_and_proxied_health_checks_succeed(trained_server):
    assert "NEXTITEM_API_KEY" in trained_server.log
    for headers in (
        {},
        {"content-type": "application/x-www-form-urlencoded"},
        {"origin": trained_server.url, "sec-fetch-site": "same-origin"},
        {"host": "localhost:9000"},
        {"host": "[::1]:9000"},
    ):
        for path, body in (("/events", "[]"), ("/users/merge", '{"source": 1, "target": 2}')):
            assert trained_server.http.post(path, content=body, headers=headers).status_code == 200
    assert (
        trained_server.http.get("/docs", headers={"sec-fetch-site": "cross-site"}).status_code
        == 200
    )
    assert (
        trained_server.http.get("/healthz", headers={"x-forwarded-for": "203.0.113.7"}).status_code
        == 200
    )


def test_without_keys_a_token_has_the_same_limits(trained_server):
    token = create_token(trained_server, "u")
    assert send_request(trained_server, token, "POST", "/events", []).status_code == 200
    assert send_request(trained_server, token, "GET", "/users/u").status_code == 403


def test_allow_no_key_accepts_private_host_names_but_no_proxy():
    authenticator = Authenticator(Settings(allow_no_key=True, allowed_hosts="Recs.example"))
    for host in (b"service:8000", b"host.docker.internal", b"172.18.0.4:8000", b"recs.example"):
        caller = authenticator.authenticate({b"host": host}, b"", AccessLevel.ADMIN)
        assert caller.access_level is AccessLevel.ADMIN
    with pytest.raises(ProblemError, match="NEXTITEM_ALLOWED_HOSTS"):
        authenticator.authenticate({b"host": b"rebound.example"}, b"", AccessLevel.CLIENT)
    with pytest.raises(ProblemError, match="proxy"):
        authenticator.authenticate({b"x-forwarded-for": b"203.0.113.7"}, b"", AccessLevel.CLIENT)


@pytest.mark.parametrize("name", ["admin_key", "api_key", "write_key"])
def test_any_one_key_makes_every_route_need_a_credential(name):
    authenticator = Authenticator(Settings(**{name: "secret"}))
    for credential in (b"", sign_token(Settings(), "u", 2**40).encode()):
        with pytest.raises(ProblemError) as error:
            authenticator.authenticate({}, credential, AccessLevel.WRITE)
        assert error.value.status == 401


@pytest.mark.parametrize("name", ["admin_key", "api_key"])
def test_settings_reject_a_write_key_that_equals_another_key(name):
    with pytest.raises(UserError, match="NEXTITEM_WRITE_KEY"):
        Settings(write_key="secret", **{name: "secret"})


def test_with_only_the_api_key_serve_warns_and_cors_covers_browser_routes(create_service, tmp_path):
    with create_service(tmp_path / "home", api_key=API_KEY) as server:
        assert "NEXTITEM_ADMIN_KEY is not set" in server.log
        assert send_request(server, API_KEY, "GET", "/stats").status_code == 403
        for path, expected in (
            ("/v1/t", SHOP_ORIGIN),
            ("/trending", SHOP_ORIGIN),
            ("/stats", None),
        ):
            response = server.http.options(path, headers={"origin": SHOP_ORIGIN})
            assert response.headers.get("access-control-allow-origin") == expected


def test_serve_reports_a_start_failure_in_one_line(trained_server, tmp_path):
    for arguments, expected_hint in (
        (["--host", "0.0.0.0", "--port", "0"], "NEXTITEM_ALLOW_NO_KEY=1"),
        (["--port", str(trained_server.port), "--workers", "2"], "--port"),
    ):
        command = [NEXTITEM, "serve", *arguments]
        result = subprocess.run(
            command, env=build_environment(tmp_path), capture_output=True, text=True, timeout=60
        )
        assert result.returncode == 1
        assert expected_hint in result.stderr and result.stderr.count("\n") == 1


def test_settings_ignore_an_empty_variable_and_name_an_invalid_one(monkeypatch):
    monkeypatch.setenv("NEXTITEM_API_KEY", "")
    monkeypatch.setenv("NEXTITEM_HISTORY", "")
    assert (Settings().api_key, Settings().history) == (None, 10_000)
    monkeypatch.setenv("NEXTITEM_CORS_ORIGINS", "shop.example")
    with pytest.raises(UserError, match=r"NEXTITEM_CORS_ORIGINS.*https://"):
        Settings()


def test_settings_expand_a_tilde_in_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NEXTITEM_HOME", "~/shop")
    assert Settings().home == tmp_path / "shop"
