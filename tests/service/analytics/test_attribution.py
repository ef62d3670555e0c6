"""What a shelf is credited with: clicks, purchases, refunds and revenue."""

import csv
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
from harness import NEXTITEM, build_environment, generate_unique_id, get_item_ids


class TrackedShelf:
    """A new shelf, so that each test has its own counts."""

    def __init__(self, server):
        self.server, self.name = server, generate_unique_id("shelf")
        server.http.put(f"/shelves/{self.name}", json={}).raise_for_status()

    def request_list(self, path):
        response = self.server.get(path, shelf=self.name)
        self.items, self.list_id = get_item_ids(response), response["recommendation_id"]

    def post_event(self, user_id, item_id, event_type="view", **fields):
        event = {"user_id": user_id, "item_id": item_id, "type": event_type}
        self.server.post("/events", event | {"recommendation_id": self.list_id} | fields)

    def get_counts(self, *names):
        """Return fields of the shelf's row in /stats, which must equal its report."""
        [row] = [row for row in self.server.get("/stats")["shelves"] if row["shelf"] == self.name]
        tomorrow = datetime.now(UTC).date() + timedelta(1)
        [report] = self.server.get("/reports", shelf=self.name, to=str(tomorrow))["rows"]
        assert report.items() <= row.items()
        return tuple(row[name] for name in names)

    def get_metric(self, name):
        return self.server.get_metric(f"shelf_{name}_total", shelf=self.name)


@pytest.fixture
def shelf(trained_server):
    return TrackedShelf(trained_server)


@pytest.fixture
def user(trained_server, shelf):
    """A user who has got a list from `shelf`."""
    user_id = trained_server.create_user("i1")
    shelf.request_list(f"/recommend/{user_id}")
    return user_id


def test_view_cart_and_purchase_count_as_one_click(shelf, user):
    for event_type in ("view", "add_to_cart", "purchase", "purchase"):  # the last is a retry
        shelf.post_event(user, shelf.items[0], event_type, value=12.34, event_id=event_type)
        assert shelf.get_counts("lists", "clicks", "click_rate") == (1, 1, 1)
    shelf.post_event(user, shelf.items[1], "purchase", value=0.66)
    assert shelf.get_counts("clicks", "purchases", "revenue") == (1, 2, 13)
    metrics = [shelf.get_metric(name) for name in ("lists", "clicks", "purchases", "revenue")]
    assert metrics == pytest.approx([1, 1, 2, 13])


def test_other_users_other_items_and_non_positive_events_are_not_credited(
    trained_server, shelf, user
):
    before = trained_server.get("/stats")["unattributed_purchases"]
    for _ in range(2):
        shelf.post_event(generate_unique_id(), shelf.items[0], "purchase", value=5)
    shelf.post_event(user, "i1", "purchase", value=5)
    shelf.post_event(user, "i2", "purchase", value=5, recommendation_id=shelf.list_id[:-9])
    for event_type in ("impression", "dislike", "Product Removed", "refund"):
        shelf.post_event(user, shelf.items[1], event_type)

    assert shelf.get_counts("lists", "clicks", "purchases", "revenue") == (1, 0, 0, 0)
    after = trained_server.get("/stats")["unattributed_purchases"]
    expected = {"invalid_id": 1, "other_user": 2, "item_not_in_list": 1, "expired": 0}
    assert {reason: after[reason] - before[reason] for reason in after} == expected


def test_list_without_a_user_is_clicked_once_by_all_users(shelf):
    shelf.request_list("/trending")
    for purchase_count in (1, 2, 3):
        shelf.post_event(generate_unique_id(), shelf.items[0], "purchase", value=2)
        expected = 1, purchase_count, 2 * purchase_count
        assert shelf.get_counts("clicks", "purchases", "revenue") == expected


def test_refunds_never_exceed_their_purchase(trained_server, shelf, user):
    first, second = shelf.items[:2]
    shelf.post_event(user, first, "purchase", value=30)
    shelf.post_event(user, second, "purchase", value=8)
    steps = [
        ({"item_id": first, "type": "Product Removed", "value": 30}, (0, 38)),
        ({"item_id": first, "type": "refund", "value": 10}, (1, 28)),
        ({"item_id": first, "type": "Order Refunded"}, (2, 8)),
        ({"item_id": first, "type": "refund", "value": 30}, (2, 8)),
        ({"item_id": second, "type": "refund", "value": -99}, (3, 0)),
    ]
    for event, expected in steps:
        trained_server.post("/events", {"user_id": user, **event})
        assert shelf.get_counts("refunds", "revenue") == expected
    assert shelf.get_metric("revenue") == shelf.get_metric("refunded") == 38


def test_refund_that_names_a_list_applies_to_that_lists_purchase(shelf, user):
    shelf.post_event(user, shelf.items[0], "purchase", value=8)
    shelf.post_event(user, shelf.items[0], "purchase", value=9, recommendation_id=None)
    shelf.post_event(user, shelf.items[0], "refund")
    assert shelf.get_counts("purchases", "refunds", "revenue") == (1, 1, 0)


def test_segment_batch_of_an_order_and_an_identify_counts_once_when_retried(trained_server, shelf):
    visitor, account = generate_unique_id(), generate_unique_id()
    shelf.request_list(f"/recommend/{visitor}")
    product = {"product_id": shelf.items[0], "price": 100, "recommendation_id": shelf.list_id}
    order = {"type": "track", "event": "Order Completed", "properties": {"products": [product]}}
    batch = [
        order | {"anonymousId": visitor, "messageId": "order"},
        {"type": "identify", "anonymousId": visitor, "userId": account, "messageId": "login"},
    ]
    for _ in range(3):
        trained_server.post("/v1/batch", {"batch": batch})
        assert shelf.get_counts("clicks", "purchases", "revenue") == (1, 1, 100)


def test_refund_dated_two_minutes_ahead_cancels_revenue(shelf, user):
    shelf.post_event(user, shelf.items[0], "purchase", value=100)
    shelf.post_event(user, shelf.items[0], "refund", timestamp=time.time() + 120)
    assert shelf.get_counts("purchases", "refunds", "revenue") == (1, 1, 0)


@pytest.mark.parametrize("is_dated", [True, False])
def test_refund_that_arrives_before_its_purchase_cancels_revenue(shelf, user, is_dated):
    for event_type, age_seconds in ("refund", 10), ("purchase", 20):
        fields = {"timestamp": time.time() - age_seconds} if is_dated else {}
        shelf.post_event(user, shelf.items[0], event_type, value=100, **fields)
    assert shelf.get_counts("purchases", "refunds", "revenue") == (1, 1, 0)


@pytest.mark.parametrize("route", ["/users/merge", "/v1/identify"])
def test_visitor_who_logs_in_before_any_event_is_credited(trained_server, shelf, route):
    visitor, account = generate_unique_id(), generate_unique_id()
    shelf.request_list(f"/recommend/{visitor}")
    names = ("source", "target") if route == "/users/merge" else ("anonymousId", "userId")
    trained_server.post(route, dict(zip(names, (visitor, account), strict=True)))
    shelf.post_event(account, shelf.items[0], "purchase", value=100)
    assert shelf.get_counts("clicks", "purchases", "revenue") == (1, 1, 100)


def test_imported_purchase_is_credited_and_a_posted_refund_cancels_it(
    create_service, models, shared_redis, tmp_path
):
    settings = {"redis_url": shared_redis.url, "key_prefix": generate_unique_id("t")}
    with create_service(models.home, **settings) as server:
        shelf, user = TrackedShelf(server), server.create_user("i1")
        shelf.request_list(f"/recommend/{user}")
        purchase = {"user_id": user, "item_id": shelf.items[0], "timestamp": int(time.time())}
        purchase |= {"type": "purchase", "value": 100, "recommendation_id": shelf.list_id}
        with (tmp_path / "orders.csv").open("w") as file:
            csv.writer(file).writerows([purchase.keys(), purchase.values()])
        command = [NEXTITEM, "import", tmp_path / "orders.csv"]
        subprocess.run(command, env=build_environment(tmp_path, **settings), check=True)
        assert shelf.get_counts("purchases", "revenue") == (1, 100)

        server.post("/events", {"user_id": user, "item_id": shelf.items[0], "type": "refund"})
        assert shelf.get_counts("refunds", "revenue") == (1, 0)


@pytest.mark.parametrize("is_bought_before_merges", [False, True])
def test_list_belongs_to_the_last_user_of_a_chain_of_merges(
    trained_server, shelf, user, is_bought_before_merges
):
    second, third = generate_unique_id(), generate_unique_id()
    if is_bought_before_merges:
        shelf.post_event(user, shelf.items[0], "purchase", value=100)
    trained_server.post("/users/merge", {"source": user, "target": second})
    trained_server.post("/users/merge", {"source": second, "target": third})
    if not is_bought_before_merges:
        shelf.post_event(third, shelf.items[0], "purchase", value=100)
    assert shelf.get_counts("clicks", "purchases", "revenue") == (1, 1, 100)

    trained_server.post("/events", {"user_id": third, "item_id": shelf.items[0], "type": "refund"})
    assert shelf.get_counts("clicks", "refunds", "revenue") == (1, 1, 0)


def test_erasure_keeps_reported_revenue(trained_server, shelf, user):
    shelf.post_event(user, shelf.items[0], "purchase", value=100)
    trained_server.http.delete(f"/users/{user}").raise_for_status()
    assert shelf.get_counts("clicks", "purchases", "revenue") == (1, 1, 100)


@pytest.mark.parametrize(
    ("setting", "revenue", "by_currency", "experiment_status"),
    [
        ("", None, {"JPY": 3000, "USD": 20, "XXX": 5}, 422),
        ("usd", 25, {"JPY": 3000, "USD": 25}, 200),
    ],
)
def test_currencies_are_never_added_together(
    create_service, models, setting, revenue, by_currency, experiment_status
):
    with create_service(models.home, currency=setting) as server:
        shelf, user = TrackedShelf(server), server.create_user("i1")
        shelf.request_list(f"/recommend/{user}")
        shelf.post_event(user, shelf.items[0], "purchase", value=20, currency="USD")
        assert shelf.get_counts("revenue") == (20,)
        assert server.get("/stats")["currency"] == "USD"

        shelf.post_event(user, shelf.items[1], "purchase", value=3000, currency="JPY")
        shelf.post_event(user, shelf.items[2], "purchase", value=5)
        assert shelf.get_counts("revenue", "revenue_by_currency") == (revenue, by_currency)
        assert server.get_metric("shelf_revenue_total", currency="JPY") == 3000

        arms = [{"name": "a", "share": 0.5}, {"name": "b", "share": 0.5}]
        config = {"shelf": shelf.name, "metric": "revenue_per_user", "arms": arms}
        assert server.http.put("/experiments/e", json=config).status_code == experiment_status


def test_lists_without_a_shelf_are_counted_under_their_route(trained_server):
    def get_counts():
        stats = trained_server.get("/stats")
        lists = {row["shelf"]: row["lists"] for row in stats["shelves"]}
        routes = "/recommend", "/together", "/similar", "/trending"
        return [*(lists.get(route, 0) for route in routes), stats["traffic"]["fallbacks"]]

    before = get_counts()
    trained_server.get(f"/recommend/{generate_unique_id()}")
    trained_server.get("/similar/i1")
    trained_server.get("/trending")  # which is not a fallback
    trained_server.post("/recommend", {"history": ["i1"], "together": ["i1"]})
    trained_server.post("/console/preview", {"history": ["i1"]})
    assert [new - old for new, old in zip(get_counts(), before, strict=True)] == [1] * 5
