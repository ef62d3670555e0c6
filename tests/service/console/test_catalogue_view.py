"""The Catalogue view."""

import pytest
from browsing import (
    get_button,
    get_link,
    submit_filter,
)
from harness import get_item_ids
from playwright.sync_api import expect


def test_catalogue_paginates_filters_and_blocks_items(catalogue_server, open_console):
    page = open_console(catalogue_server, "#catalogue")
    titles = page.locator("#catalogue .item-title")
    expect(titles).to_have_count(48)
    get_link(page, "Next page").click()
    expect(titles).to_have_text(["Thing 08", "Thing 09"])
    submit_filter(page, "Add filter", "brand", "is", "reed")
    expect(titles).to_have_text(["Thing 17", "Thing 27", "Thing 37", "Thing 47", "Thing 07"])
    submit_filter(page, "Add filter", "size", "is", "S|M")
    expect(titles).to_have_text(["Thing 07"])
    page.get_by_label("Remove size is S|M").click()
    get_link(page, "Thing 47").click()
    expect(page.get_by_role("row", name="price")).to_contain_text("47.5")
    page.get_by_label("Block Thing 47").click()
    get_button(page, "Yes").click()
    expect(page.get_by_text("It is blocked")).to_be_visible()
    assert "i47" not in get_item_ids(
        catalogue_server.post("/recommend", {"history": ["i45", "i46"]})
    )
    get_link(page, "Back to the catalogue").click()
    page.get_by_label("Show").select_option(label="Blocked items")
    expect(titles).to_have_text(["Thing 47"])
    page.get_by_label("Unblock Thing 47").click()
    expect(page.get_by_text("0 items.")).to_be_visible()
    assert (
        get_item_ids(catalogue_server.post("/recommend", {"history": ["i45", "i46"]}))[0] == "i47"
    )


@pytest.mark.parametrize("uses_link", [False, True])
def test_returning_from_an_item_restores_the_scroll_position(
    catalogue_server, open_console, uses_link
):
    page = open_console(catalogue_server, "#catalogue")
    expect(page.get_by_text("none blocked")).to_be_visible()
    item_link = get_link(page, "Thing 46")
    item_link.scroll_into_view_if_needed()
    scroll_offset = page.evaluate("scrollY")
    assert scroll_offset > 500
    item_link.click()
    expect(page.get_by_role("row", name="price")).to_be_visible()
    if uses_link:
        get_link(page, "Back to the catalogue").click()
    else:
        page.go_back()
    expect(item_link).to_be_focused()
    assert page.evaluate("scrollY") == scroll_offset


def test_search_matches_a_plural_and_a_category(create_service, tmp_path, open_console):
    with create_service(tmp_path / "home") as server:
        server.put_items(
            {"item_id": "1", "title": "Dome tent", "categories": ["Camping"]},
            {"item_id": "2", "title": "Kettle", "categories": ["Kitchen"]},
        )
        page = open_console(server, "#catalogue")
        for text, expected in (
            ("tents", "Dome tent"),
            ("kettle", "Kettle"),
            ("Camping", "Dome tent"),
        ):
            page.get_by_label("Search the catalogue").fill(text)
            expect(page.locator("#catalogue .item-title")).to_have_text([expected])
        page.close()
