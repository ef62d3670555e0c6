import asyncio
import json
import time
from pathlib import Path

import pytest
from harness import generate_unique_id, get_item_ids, wait_until

from nextitem.service.api.schemas.recommendations import RecommendationResponse


def request_all_lists(trained_server, **options):
    """Return one response for each kind of list request, all with `options`."""
    user = trained_server.create_user("i1", "i2")
    candidates = [f"i{n}" for n in range(50)]
    return [
        trained_server.get(f"/recommend/{user}", **options),
        trained_server.get(f"/recommend/{generate_unique_id()}", **options),
        trained_server.get("/similar/i2", **options),
        trained_server.post("/recommend", {"history": ["i1", "i2"], **options}),
        trained_server.post("/recommend", {"user_id": user, "candidates": candidates, **options}),
    ]


def test_each_event_changes_the_next_list(trained_server, models):
    user = generate_unique_id()
    assert trained_server.get(f"/recommend/{user}")["source"] == "trending"
    for item, next_item in (("i10", "i11"), ("i11", "i12"), ("i12", "i13")):
        trained_server.post("/events", {"user_id": user, "item_id": item})
        response = trained_server.get(f"/recommend/{user}")
        assert (response["source"], response["model_version"]) == ("model", models.small)
        assert next_item in get_item_ids(response)[:2]


def test_every_list_route_returns_the_documented_schema(trained_server):
    for response in request_all_lists(trained_server) + request_all_lists(
        trained_server, explain=True
    ):
        assert RecommendationResponse(**response).model_dump(exclude_unset=True) == response
        scores = [item["score"] for item in response["items"]]
        assert len(scores) == 10 and scores == sorted(scores, reverse=True)
    assert trained_server.get("/similar/i2", category="red")["items"][0]["title"].startswith(
        "Thing"
    )


def test_a_session_ranks_like_a_stored_history_and_is_not_stored(trained_server):
    user = trained_server.create_user("i20")
    continued = trained_server.post("/recommend", {"user_id": user, "history": ["i21"]})
    assert trained_server.get_stored_item_ids(user) == ["i20"]
    assert (
        continued["items"]
        == trained_server.post("/recommend", {"history": ["i20", "i21"]})["items"]
    )
    assert "i22" in get_item_ids(continued)[:2]


def test_seen_exclude_covers_the_whole_history(trained_server):
    user = trained_server.create_user("i7", *["i5", "i6"] * 300)
    assert "i7" not in get_item_ids(trained_server.get(f"/recommend/{user}", k=500, seen="exclude"))
    assert "i7" in get_item_ids(trained_server.get(f"/recommend/{user}", k=500, seen="include"))


def test_an_unmodelled_item_in_the_history_is_skipped(trained_server):
    response = trained_server.get(
        f"/recommend/{trained_server.create_user('i30', 'i31', generate_unique_id('item'))}"
    )
    assert response["source"] == "model"
    assert "i32" in get_item_ids(response)[:2]


def test_a_disliked_item_is_excluded_and_is_not_positive_feedback(trained_server):
    user = trained_server.create_user("i3", type="dislike")
    assert trained_server.get(f"/recommend/{user}")["source"] == "trending"
    for response in (
        trained_server.get(f"/recommend/{user}", k=500, seen="include"),
        trained_server.get("/similar/i2", k=500, user_id=user),
        trained_server.post(
            "/recommend", {"user_id": user, "history": ["i2"], "candidates": ["i3", "i4"]}
        ),
    ):
        assert "i3" not in get_item_ids(response) and "i4" in get_item_ids(response)


def test_category_and_exclude_apply_before_truncation_to_k(trained_server):
    for response in request_all_lists(
        trained_server, category=["red", "black"], exclude=["i3", "i5"], k=18
    ):
        assert set(get_item_ids(response)) == {f"i{n}" for n in range(50) if n % 5 in (0, 3)} - {
            "i3",
            "i5",
        }
        assert response["cursor"] is None


@pytest.mark.parametrize("change", ["unavailable", "deleted"])
def test_a_withdrawn_item_is_excluded_at_once_and_lists_stay_full(trained_server, change):
    assert "i3" in get_item_ids(request_all_lists(trained_server)[0])
    if change == "deleted":
        trained_server.http.delete("/items/i3")
        assert trained_server.http.get("/similar/i3").status_code == 404
    else:
        trained_server.put_items({"item_id": "i3", "available": False})
    try:
        for response in request_all_lists(trained_server, k=45):
            assert len(get_item_ids(response)) == 45 and "i3" not in get_item_ids(response)
    finally:
        trained_server.put_items(
            {"item_id": "i3", "title": "Thing 3", "categories": ["black"], "available": True}
        )
    assert "i3" in get_item_ids(request_all_lists(trained_server)[0])


def test_unknown_candidates_come_last_in_the_given_order(trained_server):
    body = {"history": ["i1", "i2"], "candidates": ["zz", "i40", "aa", "i3", 99]}
    assert get_item_ids(trained_server.post("/recommend", body)) == ["i3", "i40", "zz", "aa", "99"]
    assert get_item_ids(trained_server.post("/recommend", {**body, "candidates": []})) == []


def test_cursor_reaches_the_last_of_1000_candidates(trained_server):
    body = {"candidates": [f"new{n}" for n in range(1000)], "k": 300}
    pages = [trained_server.post("/recommend", body)]
    while cursor := pages[-1]["cursor"]:
        pages.append(trained_server.post("/recommend", {**body, "cursor": cursor}))
    assert [item for page in pages for item in get_item_ids(page)] == body["candidates"]


def test_similar_returns_neighbours_and_404_for_an_unknown_item(trained_server):
    item_ids = get_item_ids(trained_server.get("/similar/i20", k=6))
    assert "i20" not in item_ids and {"i19", "i21"} & set(item_ids)
    assert trained_server.http.get("/similar/nothing").status_code == 404


def test_removing_the_first_because_item_lowers_the_score(trained_server):
    history = ["i8", "i9", "i10"]
    top_item = trained_server.post("/recommend", {"history": history, "explain": True})["items"][0]
    assert sum(top_item["signals"].values()) == pytest.approx(top_item["score"], abs=1e-3)
    history.remove(top_item["because"][0]["item_id"])
    reduced_response = trained_server.post(
        "/recommend", {"history": history, "candidates": [top_item["item_id"]]}
    )
    assert reduced_response["items"][0]["score"] < top_item["score"]


def test_two_cursor_pages_equal_one_list_of_twice_the_length(trained_server):
    path = f"/recommend/{trained_server.create_user('i1')}"
    first = trained_server.get(path, k=7)
    assert get_item_ids(first) + get_item_ids(
        trained_server.get(path, k=7, cursor=first["cursor"])
    ) == get_item_ids(trained_server.get(path, k=14))
    assert (
        trained_server.http.get(path, params={"cursor": first["cursor"][:-11]}).status_code == 422
    )


def test_concurrent_requests_each_get_their_own_response(trained_server):
    users = [trained_server.create_user(f"i{n}") for n in range(20)]
    expected = [get_item_ids(trained_server.get(f"/recommend/{user}", k=3)) for user in users]

    async def request_list(user):
        reader, writer = await asyncio.open_connection("127.0.0.1", trained_server.port)
        writer.write(f"GET /recommend/{user}?k=3 HTTP/1.0\r\n\r\n".encode())
        response = await reader.read()
        writer.close()
        return get_item_ids(json.loads(response.partition(b"\r\n\r\n")[2]))

    async def request_concurrently():
        return await asyncio.gather(*map(request_list, users * 10))

    assert asyncio.run(request_concurrently()) == expected * 10


def test_item_search_finds_titles_and_uncatalogued_ids(trained_server):
    uncatalogued_id = generate_unique_id("Bare")
    trained_server.create_user(uncatalogued_id)
    assert get_item_ids(trained_server.get("/items", q="thing 4", limit=2))[0] == "i4"
    assert trained_server.get("/items", q=uncatalogued_id.upper())["items"] == [
        {"item_id": uncatalogued_id, "title": None}
    ]
    assert len(get_item_ids(trained_server.get("/items", limit=5))) == 5


def test_the_service_loads_no_torch(trained_server):
    libraries = Path(f"/proc/{trained_server.process.pid}/maps").read_text()
    assert "onnxruntime" in libraries and "libtorch" not in libraries


def test_lists_are_trending_without_a_model(create_service, tmp_path):
    with create_service(tmp_path / "home", history=1000) as server:
        readiness = server.get("/readyz")
        assert (readiness["model_version"], readiness["degraded"]) == (None, False)
        empty = server.get("/recommend/ada")
        assert (empty["items"], empty["source"], empty["cursor"]) == ([], "trending", None)

        for seen in ("abcde", "abcd", "abc", "ab"):
            server.create_user(*seen)
        returning_user = server.create_user("a")
        assert get_item_ids(server.get("/recommend/ada")) == list("abcde")
        assert get_item_ids(server.get(f"/recommend/{returning_user}")) == list("bcde")
        last = server.get(f"/recommend/{server.create_user(*'abcd')}", k=50)
        assert (get_item_ids(last), last["cursor"]) == (["e"], None)

        now = time.time()
        for batch in range(10):
            clicks = range(batch * 10_000, (batch + 1) * 10_000)
            events = [
                {"user_id": "bot", "item_id": "z", "timestamp": now + n / 1e5} for n in clicks
            ]
            server.post("/events", events)
        assert len(server.get_stored_item_ids("bot")) == 1000
        assert "z" not in get_item_ids(server.get("/recommend/ada", k=4))


def test_plain_scores_ignore_popularity(create_service, trained_server, models):
    with create_service(models.home, plain_scores=1) as server:
        body = {"history": ["i1", "i2"], "k": 48}
        expected_items = server.post("/recommend", body)["items"]
        server.post("/events", [{"user_id": n, "item_id": "i40"} for n in range(300)])
        assert wait_until(lambda: get_item_ids(server.get("/recommend/new"))[0] == "i40")
        assert server.post("/recommend", body)["items"] == expected_items
