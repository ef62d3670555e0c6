"""The Explore view: users, simulated visits, each kind of list, and its state in the URL."""

import re
from urllib.parse import quote

import pytest
from browsing import (
    HTML_TITLE,
    create_user,
    find_overflowing_elements,
    get_button,
    get_history_titles,
    get_link,
    get_list_titles,
    get_title,
    get_titles,
    search_catalogue,
    select_user,
    start_proxy,
    submit_filter,
)
from harness import get_item_ids, wait_until
from playwright.sync_api import expect


def test_clicking_items_simulates_a_visit_that_is_not_stored_and_can_be_undone(
    catalogue_server, open_console
):
    expected = get_titles(catalogue_server.post("/recommend", {"history": ["i10", "i11"]}))
    stats_before = catalogue_server.get("/stats")
    page = open_console(catalogue_server)
    get_button(search_catalogue(page, "Thing 10"), "Thing 10").click()
    expect(get_list_titles(page).first).to_have_text("Thing 11")
    expect(page.locator("#list summary").first).to_have_text("Because of Thing 10")
    expect(page.locator("#list .price").first).to_have_text("11.50")
    get_list_titles(page).first.dblclick(delay=150)
    expect(get_list_titles(page)).to_have_text(expected)
    expect(get_history_titles(page)).to_have_text(["Thing 11", "Thing 10"])

    select_user(page, "mistyped")
    expect(page.locator("#user-status")).to_contain_text("No events are stored for “mistyped”")
    get_button(page, "Undo").click()
    expect(get_history_titles(page)).to_have_text(["Thing 11", "Thing 10"])
    page.get_by_label("Remove Thing 11").click()
    expect(get_list_titles(page).first).to_have_text("Thing 11")
    assert catalogue_server.get("/stats") == stats_before


def test_user_picker_offers_samples_and_reports_a_trailing_space(catalogue_server, open_console):
    user_id = create_user(catalogue_server, "spaced", "i3")
    page = open_console(catalogue_server)
    page.get_by_role("list", name="Sample users").get_by_role("link").first.click()
    expect(page.locator("#user-status")).to_contain_text(re.compile(r"has \d+ event"))
    select_user(page, f"{user_id} ")
    expect(page.locator("#user-status")).to_contain_text("ends with a space")
    get_link(page, f"Look up “{user_id}”").click()
    expect(get_list_titles(page).first).to_have_text("Thing 04")
    catalogue_server.post("/events", {"user_id": user_id, "item_id": "i4"})
    expect(get_history_titles(page)).to_have_text(["Thing 04", "Thing 03"])
    expect(get_list_titles(page).first).to_have_text("Thing 05")


def test_url_restores_the_view_and_similar_applies_its_options(catalogue_server, open_console):
    user_id = create_user(catalogue_server, "linked", "i20", "i21", "i22")
    parameters = {"user_id": user_id, "category": "Even", "filter": "price<29", "seen": "exclude"}
    disliked = get_item_ids(catalogue_server.get("/similar/i21", **parameters))[0]
    catalogue_server.post("/events", {"user_id": user_id, "item_id": disliked, "type": "dislike"})
    expected = get_titles(catalogue_server.get("/similar/i21", **parameters))
    assert expected and not {get_title(disliked), "Thing 20", "Thing 22"} & set(expected)

    page = open_console(catalogue_server)
    select_user(page, user_id)
    page.get_by_label("Category").select_option(label="Even (25)")
    page.get_by_label("Seen items").select_option(label="Left out")
    get_button(page, "More rules").click()
    submit_filter(page, "Add filter", "price", "is under", "29")
    get_link(page.locator("#history"), "Similar to Thing 21").click()
    expect(get_list_titles(page)).to_have_text(expected)
    second_page = open_console(catalogue_server, page.url.removeprefix(f"{catalogue_server.url}/"))
    expect(get_list_titles(second_page)).to_have_text(expected)
    expect(second_page.get_by_label("User id")).to_have_value(user_id)
    second_page.close()
    page.reload()
    expect(get_list_titles(page)).to_have_text(expected)
    expect(page.get_by_label("Category")).to_have_value("Even")
    page.go_back()
    del parameters["user_id"]
    expect(get_list_titles(page)).to_have_text(
        get_titles(catalogue_server.get(f"/recommend/{user_id}", **parameters))
    )
    get_link(search_catalogue(page, "Thing 05"), "Similar to Thing 05").click()
    expect(page.locator("#context-items")).to_contain_text("Thing 05")


def test_each_list_kind_equals_the_api_response(catalogue_server, open_console):
    user_id = create_user(catalogue_server, "kinds", "i10", "i11", type="purchase")
    catalogue_server.post("/events", {"user_id": user_id, "item_id": "i12"})
    page = open_console(catalogue_server, f"#explore?user={user_id}")
    for kind, path, parameters in (
        ("Buy again", f"/recommend/{user_id}", {"seen": "purchased"}),
        ("New to them", f"/recommend/{user_id}", {"seen": "exclude"}),
        ("Similar", "/similar/i12", {"user_id": user_id}),
        ("Trending", "/trending", {"user_id": user_id}),
        ("Bought together", "/together", {"user_id": user_id, "item": "i12"}),
    ):
        get_link(page, kind).click()
        expect(get_list_titles(page)).to_have_text(
            get_titles(catalogue_server.get(path, **parameters))
        )
    get_link(page.locator("#history"), "Add to basket: Thing 10").click()
    expect(page.locator("#context-items .item-title")).to_have_text(["Thing 12", "Thing 10"])
    basket = catalogue_server.get("/together", user_id=user_id, item=["i12", "i10"])
    expect(get_list_titles(page)).to_have_text(get_titles(basket))


def test_each_reason_is_the_signal_that_decided_and_has_a_legend(catalogue_server, open_console):
    user_id = create_user(catalogue_server, "reasons", "i40", "i20", "i21", type="purchase")
    page = open_console(catalogue_server, f"#explore?user={user_id}&kind=again")
    reasons = page.locator("#list summary")
    expect(reasons).to_have_text(["They had it before"] * 3)

    get_link(page, "For you").click()
    expect(reasons).to_have_count(10)
    items = catalogue_server.get(f"/recommend/{user_id}", explain=True)["items"]
    signal_labels = {
        "model": "Taste",
        "trend": "Trend",
        "repeat": "Own history",
        "follow": "Often follows",
        "content": "Description",
    }
    expect(page.locator("#list dt").filter(has_text="(decided)")).to_have_text(
        [f"{signal_labels[item['reason']]} (decided)" for item in items]
    )
    is_called_popular = [text == "Popular now" for text in reasons.all_inner_texts()]
    assert is_called_popular == [item["reason"] == "trend" for item in items]
    page.get_by_text("What the reasons mean").click()
    for label in signal_labels.values():
        expect(page.locator("#signal-legend").get_by_text(label, exact=True)).to_be_visible()


def test_a_fallback_list_states_its_cause(catalogue_server, open_console):
    catalogue_server.put_items({"item_id": "unlearned"}, {"item_id": "gone"})
    catalogue_server.http.delete("/items/gone").raise_for_status()
    page = open_console(catalogue_server)
    for item, reason in (("unlearned", "has not learned it"), ("gone", "was deleted")):
        page.goto(f"{catalogue_server.url}/#explore?kind=similar&item={item}")
        expect(page.get_by_role("region", name="Lists")).to_contain_text(reason)
        expect(get_list_titles(page)).to_have_count(0)
        get_link(page, "Back to recommendations").click()
        expect(get_list_titles(page)).to_have_count(10)
    catalogue_server.http.delete("/items/unlearned").raise_for_status()
    select_user(page, create_user(catalogue_server, "held", "i3", held_out=True))
    expect(page.locator("#list-status")).to_contain_text("in the holdout")
    page.goto(f"{catalogue_server.url}/#shelves?name=x&draft=%7B")
    get_link(page, "Start again.").click()
    expect(get_list_titles(page)).to_have_count(10)


def test_slow_and_failed_requests_never_show_another_users_list(catalogue_server, open_console):
    first_id, slow_id, failing_id = (
        create_user(catalogue_server, f"turn{index}-", f"i{index}") for index in (5, 15, 25)
    )
    page, delayed_routes = open_console(catalogue_server, f"#explore?user={first_id}"), []
    expect(get_list_titles(page).first).to_have_text("Thing 06")

    def handle_route(route):
        parameters = route.request.url + (route.request.post_data or "")
        if slow_id in parameters:
            delayed_routes.append(route)
        elif failing_id in parameters:
            route.fulfill(status=502, body="<h1>Bad Gateway</h1>")
        else:
            route.continue_()

    page.route(re.compile(r"/console/(user\?|preview)"), handle_route)
    list_region = page.get_by_role("region", name="Lists")
    select_user(page, slow_id)
    expect(list_region.get_by_text("Loading…")).to_be_visible()
    assert get_list_titles(page).count() == get_history_titles(page).count() == 0
    expect(list_region.get_by_role("alert")).to_contain_text("did not respond within 10 seconds")

    select_user(page, failing_id)
    expect(list_region.get_by_role("alert")).to_contain_text("status 502")
    for route in delayed_routes:
        route.continue_()
    with page.expect_response("**/console/status"):  # a healthy poll must not clear the error
        pass
    expect(page.locator("#user-status").get_by_role("alert")).to_be_visible()
    assert get_list_titles(page).count() == get_history_titles(page).count() == 0
    page.unroute_all()
    expect(get_list_titles(page).first).to_have_text("Thing 26")


def test_markup_is_rendered_as_text_and_images_get_no_referrer(catalogue_server, open_console):
    user_id = create_user(catalogue_server, "../ann <i>?#%&", "i29", "i30")
    with start_proxy() as image_host:
        image_urls = {
            "i31": f"{image_host.origin}/thing.svg",
            "i32": "javascript:document.title=1",
            "i33": '" onerror="document.title=1',
            "i34": f"{catalogue_server.url}/recommend/{quote(user_id, safe='')}",
            "i35": "recommend/someone",
        }
        updated_items = [
            {"item_id": item_id, "attributes": {"image": url}}
            for item_id, url in image_urls.items()
        ]
        originals = [catalogue_server.get(f"/items/{item_id}") for item_id in image_urls]
        catalogue_server.put_items(*updated_items)
        list_count = catalogue_server.get("/stats")["traffic"]["lists"]
        page = open_console(catalogue_server, f"#explore?user={quote(user_id, safe='')}")
        expect(get_history_titles(page)).to_have_text([HTML_TITLE, "Thing 29"])
        expect(page.locator("#list summary").first).to_contain_text(HTML_TITLE)
        assert not page.locator("main i, .item-title b, img[onerror]").count()
        get_link(page, "Catalogue").click()
        page.get_by_label("Search the catalogue").fill("Thing 3")
        expect(page.locator("#catalogue .item-title").filter(has_text="Thing 00")).to_have_count(0)
        sources = page.locator("main img").evaluate_all(
            "(images) => images.map((image) => image.src)"
        )
        assert [element for element in sources if not element.startswith("data:")] == [
            image_urls["i31"]
        ]
        [(_, headers), *_] = wait_until(lambda: image_host.requests)
    assert "referer" not in headers
    assert page.title() == "Catalogue · nextitem console"
    assert catalogue_server.get("/stats")["traffic"]["lists"] == list_count
    catalogue_server.put_items(*originals)


def test_explore_is_usable_by_keyboard(catalogue_server, open_console):
    page = open_console(catalogue_server)

    def press_tab_until(target):
        expect(target).to_be_visible()
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("(element) => element === document.activeElement"):
                return
        pytest.fail("40 Tab presses did not reach the element.")

    press_tab_until(page.get_by_label("Search the catalogue"))
    page.keyboard.type("thing 20\n")
    press_tab_until(get_button(page.get_by_role("list", name="Matches"), "Thing 20"))
    page.keyboard.press("Enter")
    expect(get_list_titles(page).first).to_have_text("Thing 21")
    press_tab_until(page.locator("#list button").first)
    for expected_title in ("Thing 22", "Thing 23"):  # focus survives a re-render
        page.keyboard.press("Enter")
        expect(get_list_titles(page).first).to_have_text(expected_title)
    press_tab_until(get_link(page.locator("#list"), "Similar to Thing 23"))
    page.keyboard.press("Enter")
    expect(page.locator("#context-items")).to_be_focused()


def test_skip_link_reaches_the_list_in_three_key_presses(catalogue_server, open_console):
    user_id = create_user(catalogue_server, "skipping", *(f"i{index}" for index in range(25)))
    page = open_console(catalogue_server, f"#explore?user={user_id}")
    expect(get_list_titles(page)).to_have_count(10)
    for key in ("Tab", "Enter", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#list button").first).to_be_focused()


def test_no_view_overflows_from_a_phone_to_a_wide_screen(catalogue_server, open_console):
    user_id = create_user(catalogue_server, "w" * 60, "i28", "i29", "i30")
    catalogue_server.get(f"/recommend/{user_id}")
    draft = quote('{"pins":[{"item_id":"i30","position":1}],"filter":["price<40"]}')
    page = open_console(catalogue_server)
    for fragment, content in (
        (f"explore?user={user_id}&diversity=0.3", "#list .item-title"),
        (f"shelves?name=wide&user={user_id}&draft={draft}", "#list .item-title"),
        ("catalogue?q=thing+3", "#catalogue .item-title"),
        ("activity", "[aria-label='Latest events'] .item-title"),
        ("traffic", "#clicks table"),
        ("models", "#scores table"),
    ):
        page.goto(f"{catalogue_server.url}/#{fragment}")
        expect(page.locator(content).first).to_be_visible()
        for width in (390, 768, 1152, 1366, 1440):
            page.set_viewport_size({"width": width, "height": 800})
            assert find_overflowing_elements(page) == [], (fragment, width)
