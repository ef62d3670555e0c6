"""The shelf editor never loses an edit, and never reports an unsaved one as saved."""

import re
from contextlib import suppress

import pytest
from browsing import (
    commit_input,
    create_user,
    get_button,
    get_link,
    get_list_titles,
    get_tile,
    get_title,
    get_titles,
    select_user,
    start_proxy,
    submit_filter,
)
from harness import generate_unique_id, get_item_ids, wait_until
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect

PIN = {"item_id": "i40", "position": 1}


@pytest.fixture
def open_editor(catalogue_server, open_console):
    """Stores a shelf with these options, and returns its editor's page and its path."""

    def open_shelf(width=1280, **options):
        name = generate_unique_id("shelf")
        catalogue_server.http.put(f"/shelves/{name}", json=options).raise_for_status()
        page = open_console(catalogue_server, f"#shelves?name={name}", width)
        expect(get_list_titles(page).first).to_be_visible()
        return page, f"/shelves/{name}"

    return open_shelf


def save_shelf(page):
    get_button(page, "Save").click()
    expect(page.locator("#save-status")).to_have_text("saved")


def test_editor_previews_saves_and_deletes_a_shelf_and_shows_its_revenue(
    catalogue_server, open_console
):
    user_id = create_user(catalogue_server, "shelved", "i10", "i11")
    page = open_console(catalogue_server, "#shelves")
    page.get_by_label("Name of a new shelf").fill("home")
    get_button(page, "New shelf").click()
    select_user(page, user_id)
    expect(get_list_titles(page).first).to_have_text("Thing 12")
    page.get_by_label("How many items").fill("4")
    submit_filter(page, "Add filter", "price", "is under", "45")
    page.get_by_label("Hide Thing 12").click()
    submit_filter(page, "Add boost", "brand", "is", "Reed")
    page.get_by_label("Factor").fill("1000")
    page.get_by_label("Item to pin").fill("Thing 40")
    get_button(page, "Thing 40").click()
    page.get_by_label("Position").fill("2")
    page.locator("#pins summary").click()
    page.locator("#pins").get_by_label("Until date").fill("2099-03-01")
    commit_input(page.locator("#pins"), "Until time", "12:00")
    page.reload()  # the draft is in the URL
    expect(get_list_titles(page).nth(1)).to_have_text("Thing 40")
    expect(page.locator("#list summary").nth(1)).to_have_text("Pinned on this shelf")
    page.get_by_label("Unpin Thing 40").click()
    expect(page.locator("#pins li")).to_have_count(0)
    page.go_back()
    expect(page.locator("#list")).to_contain_text("boosted")
    assert catalogue_server.http.get("/shelves/home").status_code == 404

    get_button(page, "Save").click()
    expect(page.locator("#save-status")).to_have_text("saved")
    shelf = catalogue_server.get("/shelves/home")
    until = page.evaluate("new Date('2099-03-01T12:00').toISOString().replace('.000', '')")
    assert shelf == {
        "name": "home",
        "k": 4,
        "filter": ["price<45"],
        "exclude": ["i12"],
        "pins": [{"item_id": "i40", "position": 2, "until": until}],
        "boosts": [{"filter": ["brand=Reed"], "factor": 1000}],
    }
    response = catalogue_server.get(f"/recommend/{user_id}", shelf="home")
    expect(get_list_titles(page)).to_have_text(list(map(get_title, get_item_ids(response))))
    purchase = {"user_id": user_id, "item_id": "i40", "type": "purchase", "value": 40.5}
    catalogue_server.post(
        "/events", purchase | {"recommendation_id": response["recommendation_id"]}
    )
    expect(get_tile(page, "Revenue")).to_have_text("40.50")
    expect(get_tile(page, "Clicks")).to_have_text("1")

    submit_filter(page, "Add filter", "price", "is under", "40")
    expect(page.locator("#list-status")).to_contain_text("Thing 40 is pinned but not shown")
    page.get_by_label("How many items").fill("0")
    page.keyboard.press("Enter")
    get_button(page, "Save").click()
    expect(page.locator(".action-error")).to_have_text("Correct the marked fields first.")
    get_button(page, "Discard changes").click()
    expect(get_list_titles(page)).to_have_count(4)
    get_button(page, "Delete").click()
    assert catalogue_server.get("/shelves/home") == shelf
    get_button(page, "Yes").click()
    expect(get_button(page, "New shelf")).to_be_visible()
    assert catalogue_server.http.get("/shelves/home").status_code == 404


def test_concurrent_edits_conflict_and_are_combined(catalogue_server, open_editor, open_console):
    page, path = open_editor(k=4, filter=["price<45", "price>1"])
    other_page = open_console(catalogue_server, "#" + page.url.partition("#")[2])
    submit_filter(page, "Add filter", "brand", "is", "Moss")
    page.get_by_label("Remove price is over 1").click()
    # The first page cannot poll, so only the ETag protects the other's change.
    page.route(f"**{path}", lambda route: route.request.method == "GET" or route.continue_())
    commit_input(other_page, "How many items", "6")
    submit_filter(other_page, "Add filter", "size", "is", "S")
    save_shelf(other_page)
    other_shelf = catalogue_server.get(path)

    with page.expect_response(lambda response: response.status == 412):
        get_button(page, "Save").click()
    expect(page.locator(".action-error")).to_contain_text("someone else has changed this shelf")
    expect(page.locator("#save-status")).to_have_text("not saved")
    page.unroute_all(behavior="ignoreErrors")
    page.reload()
    expect(page.locator("#conflict").get_by_role("row", name="How many items")).to_contain_text(
        "64"
    )
    get_button(page, "Save").click()
    expect(page.locator(".action-error")).to_contain_text("Resolve the conflict")
    assert catalogue_server.get(path) == other_shelf
    get_button(page, "Combine both").click()
    save_shelf(page)
    assert catalogue_server.get(path) == other_shelf | {
        "filter": ["price<45", "size=S", "brand=Moss"]
    }


def test_creating_a_taken_name_is_refused_or_conflicts(catalogue_server, open_console):
    page = open_console(catalogue_server, "#shelves")
    page.get_by_label("Name of a new shelf").fill("contested")
    get_button(page, "New shelf").click()
    commit_input(page, "How many items", "5")
    catalogue_server.http.put("/shelves/contested", json={"k": 2}).raise_for_status()
    get_button(page, "Save").click()
    expect(page.locator("#conflict")).to_contain_text("A shelf of this name was created")
    expect(page.get_by_label("How many items")).to_have_value("5")
    get_button(page, "Keep theirs").click()
    expect(page.get_by_label("How many items")).to_have_value("2")

    get_link(page, "All shelves").click()
    page.get_by_label("Name of a new shelf").fill("contested")
    get_button(page, "New shelf").click()
    expect(page.get_by_role("alert")).to_contain_text("A shelf named contested exists")
    assert catalogue_server.get("/shelves/contested")["k"] == 2


def test_a_draft_survives_the_deletion_of_its_shelf(catalogue_server, open_editor):
    page, path = open_editor(k=4, pins=[PIN])
    commit_input(page, "How many items", "5")
    catalogue_server.http.delete(path).raise_for_status()
    expect(page.locator("#conflict")).to_contain_text("was deleted")
    get_button(page, "Keep mine").click()
    save_shelf(page)
    shelf = catalogue_server.get(path)
    assert (shelf["k"], shelf["pins"]) == (5, [PIN])


@pytest.mark.parametrize("later_size", [4, 7])  # 4 restores the value from before the save
def test_an_edit_during_a_save_stays_unsaved(catalogue_server, open_editor, later_size):
    page, path = open_editor(k=4)
    delayed_routes = []
    page.route(
        f"**{path}",
        lambda route: (
            delayed_routes.append(route) if route.request.method == "PUT" else route.continue_()
        ),
    )
    commit_input(page, "How many items", "5")
    with page.expect_request(lambda request: request.method == "PUT"):
        get_button(page, "Save").click()
    commit_input(page, "How many items", str(later_size))
    expect(get_list_titles(page)).to_have_count(later_size)
    page.unroute_all()
    for route in delayed_routes:
        with suppress(PlaywrightError):  # unrouting may have released it
            route.continue_()
    expect(get_button(page, "Save")).to_have_attribute("aria-busy", "false")
    assert catalogue_server.get(path)["k"] == 5
    expect(page.locator("#save-status")).to_have_text("not saved")
    expect(page.get_by_label("How many items")).to_have_value(str(later_size))
    expect(page.locator("#conflict")).to_have_count(0)
    save_shelf(page)
    assert catalogue_server.get(path)["k"] == later_size


def test_an_end_date_without_a_time_is_stored_and_the_zone_is_shown(catalogue_server, open_editor):
    page, path = open_editor(pins=[PIN])
    page.locator("#pins summary").click()
    expect(page.locator("#pins")).to_contain_text("Pacific/Auckland")
    page.get_by_label("Until date").press_sequentially("06")
    expect(page.locator("#save-status")).to_have_text("not saved")
    get_button(page, "Save").click()
    expect(page.locator(".action-error")).to_contain_text("incomplete")
    page.get_by_label("Until date").fill("2099-06-01")
    expect(page.get_by_label("Until time")).to_have_value("23:59")
    save_shelf(page)
    assert catalogue_server.get(path)["pins"] == [PIN | {"until": "2099-06-01T11:59:00Z"}]


def test_save_asks_about_a_filter_that_is_typed_but_not_added(catalogue_server, open_editor):
    page, path = open_editor(k=4)
    value_input = page.get_by_role("form", name="Add filter").get_by_label("Value")
    value_input.fill("20")
    expect(page.locator("#save-status")).to_have_text("not saved")
    get_button(page, "Save").click()
    expect(page.locator(".action-error")).to_contain_text("“20” is typed but not added")
    expect(value_input).to_be_focused()
    value_input.press("Enter")
    expect(page.locator(".action-error")).to_have_count(0)
    save_shelf(page)
    assert catalogue_server.get(path)["filter"] == ["price<20"]


def test_draft_and_sample_users_survive_preview_clicks_and_navigation(
    catalogue_server, open_editor
):
    for prefix in ("sample-a", "sample-b"):
        create_user(catalogue_server, prefix, "i3")
    page, path = open_editor(k=4)
    commit_input(page, "How many items", "3")
    samples = page.get_by_role("list", name="Sample users").get_by_role("link")
    expect(samples.nth(1)).to_be_visible()
    sample_ids = samples.all_inner_texts()
    for index in (0, 1):
        samples.nth(index).click()
        expect(page.locator("#user-status")).to_contain_text(f"{sample_ids[index]} has")
    expect(samples).to_have_text(sample_ids)
    get_list_titles(page).first.click()
    expect(page.get_by_label("How many items")).to_have_value("3")

    get_link(page, "Catalogue").click()
    get_link(page, "Shelves").click()
    name = path.removeprefix("/shelves/")
    expect(page.get_by_role("row", name=name)).to_contain_text("unsaved changes")
    get_link(page, name).click()
    expect(page.get_by_label("How many items")).to_have_value("3")
    expect(page.locator("#save-status")).to_have_text("not saved")


def test_invalid_numbers_are_explained_beside_their_fields(catalogue_server, open_editor):
    page, path = open_editor(pins=[PIN], boosts=[{"filter": ["brand=Reed"], "factor": 2}])
    stored_shelf = catalogue_server.get(path)
    commit_input(page, "Position", "")
    commit_input(page, "Factor", "0")
    expect(page.locator("#pins").get_by_role("alert")).to_contain_text("a whole number from 1")
    expect(page.locator("#boosts").get_by_role("alert")).to_contain_text("a number above 0")
    get_button(page, "Save").click()
    expect(page.get_by_label("Position")).to_be_focused()
    expect(page.locator("main")).not_to_contain_text(re.compile(r"pins\[|Input should"))
    assert catalogue_server.get(path) == stored_shelf


def test_weight_and_personalization_are_previewed_and_saved(catalogue_server, open_editor):
    page, path = open_editor(k=5)
    page.get_by_label("Favour higher").select_option("price")
    page.get_by_label("Favour by").select_option(label="Much")
    page.get_by_label("Reorder search results").select_option(label="Not at all")
    save_shelf(page)
    name = path.removeprefix("/shelves/")
    options = {"name": name, "k": 5, "personalization": 0}
    assert catalogue_server.get(path) == options | {"weight_by": "price", "weight": 1}
    expect(get_list_titles(page)).to_have_text(
        get_titles(catalogue_server.post("/recommend", {"shelf": name}))
    )
    page.get_by_label("Favour higher").select_option(label="Nothing")
    page.get_by_label("Seen items").select_option(label="Only those bought")
    save_shelf(page)
    assert catalogue_server.get(path) == options | {"seen": "purchased"}
    page.get_by_label("Rank by").select_option(label="Next purchase")  # the model saw no purchase
    get_button(page, "Save").click()
    expect(page.locator(".action-error")).to_contain_text(re.compile("^Rank by: .*purchase"))


def test_the_services_warnings_are_shown(open_editor):
    page, _ = open_editor(pins=[{"item_id": "no-such-item", "position": 1}])
    shelf_region = page.get_by_role("region", name="Shelf", exact=True)
    expect(shelf_region).to_contain_text(re.compile("Pin 1: .*no-such-item"))


def test_save_stays_on_a_phones_screen_and_escape_closes_things(open_editor):
    page, _ = open_editor(width=390, pins=[PIN])
    get_list_titles(page).last.scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 800
    expect(get_button(page, "Save")).to_be_in_viewport(ratio=1)
    for open_element, opened in (
        (get_button(page, "Delete").click, get_button(page, "Yes")),
        (page.locator("#pins summary").click, page.get_by_label("Until date")),
        (lambda: page.get_by_label("Item to pin").fill("Thing"), page.get_by_label("Matches")),
    ):
        open_element()
        expect(opened).to_be_visible()
        page.keyboard.press("Escape")
        expect(opened).to_be_hidden()


def test_cross_origin_writes_are_refused(catalogue_server, open_console, browser_context):
    catalogue_server.http.put("/shelves/kept", json={"k": 3}).raise_for_status()
    serving = catalogue_server.get("/models")["current"]
    refusal_count = catalogue_server.get_metric(
        "requests_total", route="/models/rollback", status="403"
    )
    with start_proxy() as other_site:
        page = browser_context.new_page()
        page.goto(f"{other_site.origin}/page")
        page.evaluate(
            """(url) => Promise.allSettled([
              fetch(`${url}/models/rollback`, {method: "POST", mode: "no-cors"}),
              fetch(`${url}/shelves/kept`, {method: "DELETE"}),
              fetch(`${url}/shelves/kept`, {method: "PUT", body: "{}"}),
            ])""",
            catalogue_server.url,
        )
    wait_until(
        lambda: (
            catalogue_server.get_metric("requests_total", route="/models/rollback", status="403")
            > refusal_count
        )
    )
    assert catalogue_server.get("/shelves/kept")["k"] == 3
    assert catalogue_server.get("/models")["current"] == serving
    assert (
        "frame-ancestors 'none'"
        in catalogue_server.http.get("/").headers["content-security-policy"]
    )
    catalogue_server.http.delete("/shelves/kept").raise_for_status()
