"""Helpers of the console's tests: a catalogue, locators, user actions and a reverse proxy."""

import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, cycle

from harness import get_item_ids

from nextitem.service.analytics.experiments import create_holdout_predicate

HOLDOUT_SHARE = 0.3
PROXY_PREFIX = "/shop/recs"
HTML_TITLE = '<img src=x onerror="document.title=1"><b>Thing</b> ' + "W" * 200
SVG_IMAGE = "<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9'/>"


def get_title(item_id):
    return HTML_TITLE if item_id == "i30" else f"Thing {item_id[1:]:0>2}"


def get_titles(response):
    return list(map(get_title, get_item_ids(response)))


def put_catalogue(server):
    """Store the items of the 50-item model, in whose sequences i1 follows i0, and so on."""
    server.put_items(
        *(
            {
                "item_id": f"i{index}",
                "title": get_title(f"i{index}"),
                "categories": ["Odd" if index % 2 else "Even"],
                "attributes": {
                    "price": index + 0.5,
                    "brand": "Reed" if index % 10 == 7 else "Moss",
                    "size": "S|M" if index == 7 else "S",
                    "image": f"data:image/svg+xml,{SVG_IMAGE}",
                },
            }
            for index in range(50)
        )
    )


def generate_user_ids(prefix, *, held_out=False):
    user_ids = (f"{prefix}{index}" for index in count())
    is_held_out = create_holdout_predicate(HOLDOUT_SHARE)
    return (user_id for user_id in user_ids if is_held_out(user_id) == held_out)


def create_user(server, prefix, *item_ids, held_out=False, **event_fields):
    user_id = next(generate_user_ids(prefix, held_out=held_out))
    events = [{"user_id": user_id, "item_id": item_id, **event_fields} for item_id in item_ids]
    server.post("/events", events)
    return user_id


def get_list_titles(page):
    return page.locator("#list .item-title")


def get_history_titles(page):
    return page.locator("#history .item-title")


def get_link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_tile(page, name):
    return page.locator(f".tiles dt:text-is('{name}') + dd")


def search_catalogue(page, text):
    page.get_by_label("Search the catalogue").fill(text)
    return page.get_by_role("list", name="Matches")


def select_user(page, user_id):
    page.get_by_label("User id").fill(user_id)
    get_button(page, "Look up").click()


def submit_filter(page, submit_label, field, comparison, value):
    form = page.get_by_role("form", name=submit_label)
    form.get_by_label("Field").select_option(field)
    form.get_by_label("Comparison").select_option(label=comparison)
    form.get_by_label("Value").fill(value)
    get_button(form, submit_label).click()


def commit_input(page, label, value):
    field = page.get_by_label(label, exact=True)
    field.fill(value)
    field.blur()


def find_overflowing_elements(page):
    """Return elements that scroll horizontally or are clipped, and short titles that wrap."""
    return page.evaluate("""() => [
      ...[...document.querySelectorAll("html, dd, td, .y-axis, .scroll")].filter(
        (element) => element.scrollWidth > element.clientWidth + 1 && element.clientWidth > 0),
      ...[...document.querySelectorAll(".item-title")].filter(
        (title) => title.textContent.length < 10 && title.getBoundingClientRect().height > 30),
    ].map((element) => element.outerHTML.slice(0, 200))""")


@contextmanager
def start_proxy(*replicas):
    """Forward PROXY_PREFIX to `replicas` round-robin, and serve an image or a page elsewhere.

    `requests` holds the path and headers of each request that was not forwarded.
    """
    replicas_by_path = {}

    class ProxyHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            if self.path.startswith(PROXY_PREFIX):
                status, headers, body = self.forward_request(self.path.removeprefix(PROXY_PREFIX))
            else:
                server.requests.append((self.path, self.headers))
                content_type = "image/svg+xml" if self.path.endswith(".svg") else "text/html"
                status, headers, body = 200, [("content-type", content_type)], SVG_IMAGE.encode()
            with suppress(ConnectionError):  # the browser has aborted the request
                self.send_response_only(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        def forward_request(self, path):
            replica = next(replicas_by_path.setdefault(path, cycle(replicas)))
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            connection = HTTPConnection("127.0.0.1", replica.port, timeout=30)
            try:
                connection.request(self.command, path, body or None, dict(self.headers))
                response = connection.getresponse()
                return response.status, response.getheaders(), response.read()
            finally:
                connection.close()

        do_GET = do_POST = do_PUT = do_DELETE = handle_request

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.requests, server.origin = [], f"http://127.0.0.1:{server.server_port}"
        server.url = server.origin + PROXY_PREFIX
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
