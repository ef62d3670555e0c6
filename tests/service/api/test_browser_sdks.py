"""The snippets of docs/segment.md, in Chromium, on a page whose origin is not the service's."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import generate_unique_id, get_item_ids, wait_until

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"
WRITE_KEY = "write-key"
# An import map stands in for a bundler. The npm package's browser build of analytics.js is UMD.
PAGE = b"""<!doctype html>
<script src="/segment.umd.js"></script>
<script type="importmap">{"imports": {
  "@segment/analytics-next": "/segment.js",
  "@rudderstack/analytics-js/bundled": "/rudderstack.js"
}}</script>"""


def read_snippets(page_name):
    return re.findall(r"```js\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL)


def replace_once(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


SEGMENT_SNIPPET, RUDDERSTACK_SNIPPET = read_snippets("segment.md")
BATCHING = 'deliveryStrategy: {strategy: "batching", config: {timeout: 50}}, apiHost'
BEACON = "useBeacon: true, beaconQueueOptions: {flushQueueInterval: 50}, configUrl"
SNIPPETS = {
    "analytics.js": SEGMENT_SNIPPET,
    "analytics.js, batching": replace_once(SEGMENT_SNIPPET, "apiHost", BATCHING),
    "analytics.js, only cdnURL": replace_once(SEGMENT_SNIPPET, "integrations", "unusedOption"),
    "rudderstack": RUDDERSTACK_SNIPPET,
    "rudderstack, beacon": replace_once(RUDDERSTACK_SNIPPET, "configUrl", BEACON),
}


@pytest.fixture(scope="module")
def server(create_service, tmp_path_factory):
    home = tmp_path_factory.mktemp("sdks") / "home"
    with create_service(
        home, api_key="api-key", admin_key="admin-key", write_key=WRITE_KEY
    ) as server:
        server.http.headers["authorization"] = "Bearer admin-key"
        yield server


@pytest.fixture(scope="module")
def shop_url(node_modules):
    scripts = {
        "/segment.umd.js": (
            node_modules / "@segment/analytics-next/dist/umd/index.js"
        ).read_bytes(),
        "/segment.js": b"export const { AnalyticsBrowser } = AnalyticsNext;",
        "/rudderstack.js": (
            node_modules / "@rudderstack/analytics-js/dist/npm/modern/bundled/esm/index.mjs"
        ).read_bytes(),
    }

    class ShopHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            content_type = "text/javascript" if self.path in scripts else "text/html"
            self.send_header("content-type", f"{content_type}; charset=utf-8")
            self.end_headers()
            self.wfile.write(scripts.get(self.path, PAGE))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ShopHandler) as shop_server:
        threading.Thread(target=shop_server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{shop_server.server_port}"
        shop_server.shutdown()


@pytest.fixture
def page(browser, server, shop_url):
    """A page of the shop. It must raise no error, and request nothing from any other host."""
    request_urls, errors = [], []
    with browser.new_context() as context:
        context.on("request", lambda request: request_urls.append(request.url))
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(shop_url)
        yield page
    assert [url for url in request_urls if not url.startswith((server.url, shop_url))] == []
    assert errors == []


def run_snippet(page, server, snippet, key, exported_name="analytics"):
    snippet = snippet.replace("YOUR_WRITE_KEY", key).replace("https", "http")
    snippet = snippet.replace("recs.shop.example", f"127.0.0.1:{server.port}")
    page.add_script_tag(content=f"{snippet}\nwindow.exported = {exported_name};", type="module")
    page.wait_for_function("'exported' in window")


@pytest.mark.parametrize("sdk", SNIPPETS)
def test_an_sdk_with_the_write_key_stores_anonymous_views_and_no_order(page, server, sdk):
    account_id = generate_unique_id()
    run_snippet(page, server, SNIPPETS[sdk], WRITE_KEY)
    anonymous_id = page.evaluate(
        """async (accountId) => {
          await new Promise((resolve) => exported.ready(resolve));
          await exported.identify(accountId);
          await exported.track("Order Completed", {products: [{product_id: "rug", price: 9}]});
          await exported.track("Product Added", {product_id: "candle"});
          return exported.getAnonymousId?.() ?? (await exported.user()).anonymousId();
        }""",
        account_id,
    )
    wait_until(lambda: {"lantern", "candle"} <= set(server.get_stored_item_ids(anonymous_id)))
    assert sorted(server.get_stored_item_ids(anonymous_id)) == ["candle", "lantern"]
    assert server.get_stored_item_ids(account_id) == []


@pytest.mark.parametrize("sdk", SNIPPETS)
def test_an_sdk_with_a_token_stores_events_under_its_user(page, server, sdk):
    user_id = generate_unique_id()
    run_snippet(page, server, SNIPPETS[sdk], server.post("/tokens", {"user_id": user_id})["token"])
    assert wait_until(lambda: server.get_stored_item_ids(user_id)) == ["lantern"]


def test_a_page_fetches_a_shelf_with_a_token(page, server):
    server.create_user("lantern", "candle")
    server.http.put("/shelves/new-for-you", json={"k": 1}).raise_for_status()
    token = server.post("/tokens", {"user_id": "ada"})["token"]
    [snippet] = read_snippets("access.md")
    run_snippet(page, server, f"const token = '{token}';\n{snippet}", token, "{ items }")
    expected_ids = get_item_ids(server.get("/recommend/ada", shelf="new-for-you"))
    assert get_item_ids(page.evaluate("exported")) == expected_ids != []
