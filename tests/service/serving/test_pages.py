"""POST /pages."""

import random

import pytest
from harness import generate_unique_id, get_item_ids

from nextitem.service.api.schemas.recommendations import PageResponse


def request_page(server, *lists, **fields):
    return server.post("/pages", {"lists": lists, **fields})["lists"]


def test_a_page_has_full_lists_in_order_and_each_is_counted(trained_server):
    user_id, shelf = trained_server.create_user("i1", "i2"), generate_unique_id("shelf")
    trained_server.http.put(f"/shelves/{shelf}", json={"k": 6}).raise_for_status()
    entries = [
        {"shelf": shelf},
        {"similar_to": "i2", "k": 4},
        {"together": "i2"},
        {"trending": True},
    ]
    page = trained_server.post("/pages", {"user_id": user_id, "lists": entries})
    assert PageResponse(**page).model_dump(exclude_unset=True) == page
    lists = page["lists"]
    assert [len(response["items"]) for response in lists] == [6, 4, 10, 10]
    assert len({item_id for response in lists for item_id in get_item_ids(response)}) == 30
    assert [response["source"] for response in lists] == ["model"] * 3 + ["trending"]
    assert lists[0]["items"] == trained_server.get(f"/recommend/{user_id}", shelf=shelf)["items"]

    click = {"user_id": user_id, "item_id": lists[0]["items"][0]["item_id"]}
    trained_server.post("/events", {**click, "recommendation_id": lists[0]["recommendation_id"]})
    [row] = [row for row in trained_server.get("/stats")["shelves"] if row["shelf"] == shelf]
    assert (row["lists"], row["clicks"]) == (2, 1)


def test_each_list_of_a_page_equals_that_list_without_the_earlier_items(trained_server):
    generator = random.Random(0)
    user_id = trained_server.create_user("i1", "i2", "i30")
    inputs = [
        {},
        {"history": ["i8"]},
        {"similar_to": "i9"},
        {"together": ["i4"]},
        {"trending": True},
    ]
    inputs += [{"candidates": ["i3", "unknown", "i40", "i31", "i4"]}]
    options = [
        {},
        {"category": "red"},
        {"seen": "include"},
        {"seen": "only"},
        {"distinct": "category"},
    ]
    for _ in range(15):
        entries = [
            {**generator.choice(inputs), **generator.choice(options), "k": generator.randint(1, 9)}
            for _ in range(generator.randint(1, 12))
        ]
        earlier_ids = []
        for entry, response in zip(
            entries, request_page(trained_server, *entries, user_id=user_id), strict=True
        ):
            expected = trained_server.post(
                "/recommend", {**entry, "user_id": user_id, "exclude": earlier_ids}
            )
            assert get_item_ids(response) == get_item_ids(expected), entry
            earlier_ids += get_item_ids(response)


def test_an_item_pinned_in_two_lists_appears_once(trained_server):
    shelf = generate_unique_id("shelf")
    trained_server.http.put(f"/shelves/{shelf}", json={"pins": [{"item_id": "i7", "position": 1}]})
    first, second = map(
        get_item_ids, request_page(trained_server, {"shelf": shelf}, {"shelf": shelf})
    )
    assert first[0] == "i7" and len({*first, *second}) == 20


def test_a_page_explains_only_the_lists_that_ask_for_it(trained_server):
    plain, explained = request_page(
        trained_server, {"history": ["i1"]}, {"history": ["i1"], "explain": True}
    )
    assert not any("reason" in item for item in plain["items"])
    assert all(item["reason"] in item["signals"] for item in explained["items"])


@pytest.mark.parametrize(
    ("body", "status", "expected_detail"),
    [
        ({"lists": []}, 422, "lists: "),
        ({"lists": [{}] * 13}, 422, "lists: At most 12"),
        ({"lists": [{}], "k": 3}, 422, "k: No such field"),
        ({"lists": [{}, {"k": 0}]}, 422, "lists[1].k: "),
        ({"lists": [{}, {"filter": "prise<5"}]}, 422, "lists[1].filter: "),
        ({"lists": [{"similar_to": "i1", "trending": True}]}, 422, "only one of"),
        ({"user_id": "a", "lists": [{"user_id": "b"}]}, 422, "one user_id"),
        ({"lists": [{}, {"similar_to": "nothing"}]}, 404, "lists[1].item_id: "),
        ({"lists": [{}, {"shelf": "nothing"}]}, 404, "no such shelf"),
    ],
)
def test_an_invalid_page_returns_a_problem_and_counts_no_list(
    trained_server, body, status, expected_detail
):
    initial_count = trained_server.get_metric("recommendations_total")
    response = trained_server.http.post("/pages", json=body)
    assert response.status_code == status and expected_detail in response.json()["detail"]
    assert trained_server.get_metric("recommendations_total") == initial_count
