"""The Activity view."""

import re

import pytest
from browsing import (
    get_link,
    get_tile,
    put_catalogue,
)
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def server(create_service, models):
    with create_service(models.home) as server:
        put_catalogue(server)
        yield server


def test_missing_item_alert_names_the_items_and_clears_once_they_are_added(server, open_console):
    server.create_user("sku-a", "sku-b", "i1")
    findings = open_console(server, "#activity").locator("#findings")
    for text in ("66.7% of events", "sku-a", "sku-b"):
        expect(findings.get_by_role("alert")).to_contain_text(text)
    server.put_items({"item_id": "sku-a"})
    expect(findings.get_by_role("alert")).to_contain_text("33.3% of events")
    expect(findings).not_to_contain_text("sku-a")
    server.put_items({"item_id": "sku-b"})
    expect(findings).to_contain_text("nothing looks wrong")


def test_activity_shows_rejections_unknown_types_and_missing_items(server, open_console):
    page = open_console(server, "#activity")
    assert server.http.post("/events", json={"userId": "u", "item_id": "i1"}).status_code == 422
    events = [("i1", "Order Completed"), ("<b>SKU-1</b>", "<i>wish</i>")]
    server.post(
        "/events",
        [
            {"user_id": "<u>ann", "item_id": item_id, "type": event_type}
            for item_id, event_type in events
        ],
    )
    for finding in ("rejected", "an item that the catalogue lacks", "unknown type"):
        expect(page.locator("#findings")).to_contain_text(finding)
    for table, text in (
        ("Rejected calls", "user_id"),
        ("Types of event", "Order CompletedA purchase"),
        ("Types of event", "<i>wish</i>A view unknown type"),
        ("Ids that the catalogue lacks", "<b>SKU-1</b>"),
    ):
        expect(page.get_by_role("region", name=table)).to_contain_text(text)
    get_link(page, "<u>ann").first.click()
    expect(page.locator("#user-status")).to_contain_text("<u>ann has 2 events")


def test_segment_orders_with_a_wrong_product_field_are_reported(server, open_console):
    order = {
        "type": "track",
        "event": "Order Completed",
        "userId": "ada",
        "properties": {"products": [{"article": "i1", "price": 5}]},
    }
    view = order | {"event": "Product Viewed", "properties": {"product_id": "i1"}}
    server.post("/v1/batch", {"batch": [order] * 100 + [view]})
    findings = open_console(server, "#activity").locator("#findings")
    expect(findings).to_contain_text(re.compile("100 Segment events .*Order Completed.*product_id"))


def test_a_rejection_names_the_path_and_the_unknown_fields(server, open_console):
    assert server.http.post("/event", json={}).status_code == 404
    assert server.http.post("/events", json={"userId": "u", "itemId": "i1"}).status_code == 422
    rows = open_console(server, "#activity").get_by_label("Rejected calls").get_by_role("row")
    expect(rows.filter(has_text="404")).to_contain_text("POST /event ")
    expect(rows.filter(has_text="itemId")).to_contain_text("userId")


def test_conflicting_order_lines_and_suppressed_events_are_counted(server, open_console):
    line = {"user_id": "bo", "item_id": "i2", "type": "purchase", "order_id": "o1", "value": 10}
    server.post("/events", line)
    server.post("/events", line | {"value": 12})
    server.http.delete("/users/bo").raise_for_status()
    server.post("/events", [line | {"timestamp": "2026-01-01", "item_id": item} for item in "ab"])
    page = open_console(server, "#activity")
    expect(get_tile(page, "Conflicting order lines")).to_have_text("1")
    expect(get_tile(page, "Events of erased users")).to_have_text("2")
    expect(page.locator("#findings")).to_contain_text(re.compile("another total. Item i2"))


def test_purchases_that_credit_no_list_are_counted_with_the_reason(server, open_console):
    response = server.post("/recommend", {"user_id": "cy", "history": ["i1"]})
    list_id = response["recommendation_id"]
    purchase = {"item_id": response["items"][0]["item_id"], "type": "purchase"}
    claims = [("dee", list_id), ("eve", list_id), ("cy", list_id[:-3])]
    server.post(
        "/events",
        [purchase | {"user_id": user_id, "recommendation_id": text} for user_id, text in claims],
    )
    notices = open_console(server, "#activity").locator("#findings .notice")
    expect(notices.filter(has_text="another user")).to_contain_text("2 purchases")
    expect(notices.filter(has_text="cut short")).to_contain_text("1 purchase ")
