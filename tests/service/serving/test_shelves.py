"""List options and stored shelves, through the service. The recommender's tests cover the rules."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import RedisServer, Server, generate_unique_id, get_item_ids, wait_until

from nextitem.errors import UserError
from nextitem.jobs.shelves import export_shelves, read_shelves, store_shelves
from nextitem.model.data.histories import hash_item_ids
from nextitem.service.api.schemas.recommendations import RecommendationResponse
from nextitem.service.serving.options import RequestOptions
from nextitem.service.serving.shelves import ShelfConfig, build_query
from nextitem.service.settings import Settings
from nextitem.service.storage.shelf_store import MAX_SHELVES

CATALOGUE = [
    {
        "item_id": f"i{n}",
        "title": f"Thing {n}",
        "categories": ["Sci-Fi" if n % 2 else "Drama"],
        "attributes": {"price": n, "family": f"f{n // 2}", "brand": "Oak" if n % 5 else "Reed"},
    }
    for n in range(50)
]
HOME_SHELF = {
    "k": 8,
    "seen": "exclude",
    "filter": ["price<40"],
    "distinct": "family",
    "pins": [{"item_id": "i30", "position": 1, "until": "2999-03-01T00:00:00Z"}],
    "boosts": [{"filter": ["brand=Reed"], "factor": 2.0, "from": "2020-01-01T00:00:00Z"}],
}


@pytest.fixture(scope="module")
def server(create_service, models):
    with create_service(models.home, api_key="client", admin_key="admin") as server:
        server.http.headers["authorization"] = "Bearer admin"
        server.put_items(*CATALOGUE)
        yield server


def put_shelf(server, shelf, name=None):
    name = name or generate_unique_id("shelf")
    server.http.put(f"/shelves/{name}", json=shelf).raise_for_status()
    return name


def get_item_numbers(response):
    return [int(item[1:]) for item in get_item_ids(response)]


def request_all_lists(server, **options):
    user = server.create_user("i1", "i2")
    return [
        server.get(f"/recommend/{user}", **options),
        server.get("/together", item=["i1", "i2"], **options),
        server.get("/together", item="i2", user_id=user, **options),
        server.get("/similar/i2", **options),
        server.get("/trending", **options),
        server.post("/recommend", {"history": ["i1", "i2"], **options}),
        server.post("/recommend", {"together": ["i1", "i2"], **options}),
        server.post("/recommend", {"candidates": [f"i{n}" for n in range(50)], **options}),
    ]


def test_every_option_works_on_every_list(server):
    options = {"filter": ["price>=10", "brand!=reed"], "category": "sci-fi", "distinct": "family"}
    options |= {"fields": "price", "diversity": 0.3, "explore": 0.2, "k": 12}
    for response in request_all_lists(server, **options):
        assert RecommendationResponse(**response).model_dump(exclude_unset=True) == response
        item_numbers = get_item_numbers(response)
        assert len(item_numbers) == 12 and all(n >= 10 and n % 2 and n % 5 for n in item_numbers)
        assert [item["attributes"] for item in response["items"]] == [
            {"price": n} for n in item_numbers
        ]


def test_a_shelf_applies_to_every_list_and_across_cursors(server):
    name = put_shelf(
        server, HOME_SHELF | {"pins": [*HOME_SHELF["pins"], {"item_id": "i21", "position": 10}]}
    )
    for response in request_all_lists(server, shelf=name):
        assert (
            get_item_numbers(response)[0] == 30
            and len({n // 2 for n in get_item_numbers(response) if n < 40}) == 8
        )
    path = f"/recommend/{server.create_user('i1')}"
    pages = [server.get(path, shelf=name)]
    while cursor := pages[-1]["cursor"]:
        pages.append(server.get(path, shelf=name, cursor=cursor))
    item_numbers = [n for page in pages for n in get_item_numbers(page)]
    assert sorted(n // 2 for n in item_numbers) == list(range(20))
    assert (item_numbers[0], item_numbers[9]) == (30, 21)


def test_seen_only_lists_only_the_users_items(server):
    user = server.create_user("i7", "i3", "i20", type="purchase")
    assert sorted(get_item_numbers(server.get(f"/recommend/{user}", seen="only"))) == [3, 7, 20]
    assert get_item_ids(server.get(f"/recommend/{generate_unique_id()}", seen="only")) == []


def test_together_excludes_the_basket_and_ignores_unknown_items(server):
    response = server.get("/together", item=["i10", "gift card", "i11"])
    assert response["source"] == "model" and not {10, 11} & set(get_item_numbers(response))
    assert {9, 12} & set(get_item_numbers(response)[:3])


def test_an_explanation_shows_a_pin_and_a_boost(server):
    items = server.post(
        "/recommend", {"history": ["i4"], "shelf": put_shelf(server, HOME_SHELF), "explain": True}
    )
    pinned, *others = items["items"]
    assert pinned["placed"] == "pin" and not any("placed" in item for item in others)
    boosts = {item["item_id"]: item["signals"].get("boost") for item in others}
    assert boosts["i5"] == pytest.approx(0.693, abs=1e-3) and boosts.get("i6") is None


def test_a_shelf_with_explain_needs_the_admin_key(server):
    options = {"shelf": put_shelf(server, {"explain": True})}
    response = server.http.get(
        "/recommend/u", params=options, headers={"authorization": "Bearer client"}
    )
    assert response.status_code == 403


def test_build_query_adds_filters_to_the_shelf_and_overrides_other_options():
    shelf = ShelfConfig.model_validate(
        HOME_SHELF | {"exclude": "a", "category": "Drama", "diversity": 0.5}
    )
    options = RequestOptions(k=10, filter=["brand=Oak"], exclude=["b"], diversity=0, distinct=None)
    query = build_query(options, shelf)
    assert (query.k, query.diversity, query.distinct, query.seen) == (10, 0, "family", "exclude")
    assert [condition.field for condition in query.filters] == ["price", "brand"]
    assert query.exclude.tolist() == hash_item_ids("ab").tolist()
    assert build_query(RequestOptions(), shelf).k == 8


def test_build_query_includes_pins_and_boosts_only_within_their_period():
    now = time.time()
    periods = [
        {},
        {"from": now + 60},
        {"until": now - 60},
        {"from": now - 60, "until": "2999-01-01"},
    ]
    pins = [{"item_id": n, "position": 1, **period} for n, period in enumerate(periods)]
    boosts = [{"filter": "a=b", "factor": n + 1, **period} for n, period in enumerate(periods)]
    query = build_query(
        RequestOptions(), ShelfConfig.model_validate({"pins": pins, "boosts": boosts})
    )
    assert [pin.item_id for pin in query.pins] == ["0", "3"]
    assert [boost.factor for boost in query.boosts] == [1, 4]


@pytest.mark.parametrize(
    ("path", "status", "expected_detail"),
    [
        ("/recommend/u?max_price=5", 422, "max_price: No such option. Write a condition"),
        ("/trending?diversty=1", 422, "write diversity"),
        ("/similar/i1?limit=5", 422, "write k"),
        ("/together", 422, "item: This field is required"),
        ("/together?items=i1", 422, "write item"),
        ("/trending?filter=prise<5", 422, "filter: No item has the field 'prise'. Did you mean"),
        ("/trending?fields=price,prise", 422, "fields: No item has the field 'prise'"),
        ("/trending?filter=price", 422, "filter[0]: "),
        ("/trending?filter=price<cheap", 422, "cannot be compared"),
        ("/trending?distinct=famly", 422, "distinct: No item has the field"),
        ("/trending?distinct=family&distinct=brand", 422, "distinct: Give one value"),
        ("/trending?distinct=age_days", 422, "distinct: Give an attribute"),
        ("/trending?objective=purchase", 422, "objective: objective=purchase needs a model"),
        ("/trending?objective=profit", 422, "objective: "),
        ("/trending?weight_by=margn", 422, "weight_by: No item has the field"),
        ("/trending?weight_by=brand", 422, "weight_by: "),
        ("/trending?weight_by=price&weight=1.5", 422, "weight: "),
        ("/trending?weight=1", 422, "weight: Give weight_by too"),
        ("/trending?personalization=-1", 422, "personalization: "),
        ("/trending?explore=nan", 422, "explore: "),
        ("/trending?" + "filter=price<5&" * 21, 422, "filter: At most 20"),
        ("/trending?shelf=nothing", 404, "shelf: There is no such shelf"),
    ],
)
def test_an_invalid_option_returns_a_problem_that_names_it(server, path, status, expected_detail):
    response = server.http.get(path)
    assert response.status_code == status and expected_detail in response.json()["detail"]


@pytest.mark.parametrize(
    ("shelf", "expected_detail"),
    [
        ({"filter": ["prise<5"]}, "filter: No item has the field"),
        ({"boosts": [{"filter": ["brnd=Reed"], "factor": 2}]}, "boosts[0].filter: No item has"),
        ({"boosts": [{"filter": ["brand=Reed"], "factor": 0}]}, "boosts[0].factor: "),
        ({"pins": [{"item_id": "i1", "position": 0}]}, "pins[0].position: "),
        ({"pins": [{"item_id": 1, "position": 1, "until": "soon"}]}, "pins[0].until: Give ISO"),
        ({"pins": [{"item_id": 1, "position": 1, "from": 2e9, "until": 1e9}]}, "later than"),
        ({"pins": [{"item_id": 1, "position": 1}] * 101}, "pins: At most 100"),
        ({"exclude": ["x" * 200] * 400}, "Keep a shelf within"),
        ({"objective": "purchase"}, "objective: "),
        ({"weight_by": "brand"}, "weight_by: "),
        ({"fields": "prise"}, "fields: No item has the field"),
        ({"cursor": "abc"}, "cursor: No such field"),
        ({"name": "another"}, "name: "),
    ],
)
def test_put_rejects_an_invalid_shelf_and_keeps_the_stored_one(server, shelf, expected_detail):
    name = put_shelf(server, {"k": 3})
    response = server.http.put(f"/shelves/{name}", json=shelf)
    assert response.status_code == 422 and expected_detail in response.json()["detail"]
    assert server.get(f"/shelves/{name}") == {"name": name, "k": 3}


def test_get_returns_the_stored_shelf_until_it_is_deleted(server):
    name = put_shelf(server, HOME_SHELF)
    stored = server.get(f"/shelves/{name}")
    assert stored == HOME_SHELF | {"name": name} and stored in server.get("/shelves")["shelves"]
    put_shelf(server, stored, name)
    assert server.http.delete(f"/shelves/{name}").status_code == 204
    assert server.http.get("/trending", params={"shelf": name}).status_code == 404


def test_a_shelf_still_serves_after_its_fields_leave_the_catalogue(server):
    server.put_items({"item_id": "i0", "attributes": {"sale": "yes"}})
    rules = {
        "filter": "sale!=no",
        "distinct": "sale",
        "boosts": {"filter": "sale=yes", "factor": 9},
    }
    name = put_shelf(server, rules | {"boosts": [rules["boosts"]]})
    server.put_items(CATALOGUE[0])
    assert len(get_item_ids(server.get("/trending", shelf=name))) == 10
    assert server.http.get("/trending?filter=sale!=no").status_code == 422


def test_replicas_load_shelf_changes_and_keep_them_during_a_redis_outage(models, tmp_path):
    with (
        RedisServer(tmp_path, fsync="no") as redis,
        Server(models.home, redis_url=redis.url) as replica,
    ):
        # Another process stores the shelves, as another replica would.
        settings = Settings(home=tmp_path, redis_url=redis.url)
        asyncio.run(store_shelves(settings, {"home": ShelfConfig(k=3)}))
        assert (
            len(get_item_ids(replica.get("/trending", shelf="home"))) == 3
        )  # a new name never waits
        asyncio.run(store_shelves(settings, {"home": ShelfConfig(k=4)}))
        wait_until(lambda: len(get_item_ids(replica.get("/trending", shelf="home"))) == 4)

        other_shelves = {f"s{n}": ShelfConfig() for n in range(MAX_SHELVES - 1)}
        asyncio.run(store_shelves(settings, other_shelves))
        assert replica.http.put("/shelves/one-more", json={}).status_code == 422
        put_shelf(replica, {"k": 5}, "home")

        redis.kill()
        response = replica.get("/recommend/ada", shelf="home")
        assert response["degraded"] and len(get_item_ids(response)) == 5
        assert replica.http.put("/shelves/home", json={}).status_code == 503


def test_shelves_round_trip_through_a_file(shared_redis, tmp_path):
    source_settings, target_settings = (
        Settings(home=tmp_path, redis_url=shared_redis.url, key_prefix=generate_unique_id("t"))
        for _ in "ab"
    )
    first_path, second_path = tmp_path / "first_path.json", tmp_path / "second_path.json"
    asyncio.run(
        store_shelves(
            source_settings,
            {"home": ShelfConfig.model_validate(HOME_SHELF), "plain": ShelfConfig()},
        )
    )
    assert asyncio.run(export_shelves(source_settings, first_path)) == 2
    asyncio.run(store_shelves(target_settings, read_shelves(first_path)))
    asyncio.run(export_shelves(target_settings, second_path))
    assert (
        first_path.read_text() == second_path.read_text()
        and '"from": "2020' in first_path.read_text()
    )

    first_path.write_text('{"shelves": [{"name": "home", "k": 0}]}')
    with pytest.raises(UserError, match=r"shelves\[0\].k"):
        read_shelves(first_path)


def test_put_and_delete_with_a_stale_etag_return_412(server):
    path = f"/shelves/{generate_unique_id('shelf')}"

    def put_if(header, etag, k):
        return server.http.put(path, json={"k": k}, headers={header: etag})

    assert put_if("if-match", "*", 1).status_code == 412
    first_etag = put_if("if-none-match", "*", 2).headers["etag"]
    assert put_if("if-none-match", "*", 3).status_code == 412
    assert server.http.get(path).headers["etag"] == first_etag
    second_etag = put_if("if-match", f'"other", W/{first_etag}', 4).headers["etag"]
    assert put_if("if-match", first_etag, 5).status_code == 412
    assert server.http.delete(path, headers={"if-match": first_etag}).status_code == 412
    assert server.get(path)["k"] == 4
    assert server.http.delete(path, headers={"if-match": second_etag}).status_code == 204
    assert put_if("if-match", second_etag, 6).status_code == 412


def test_concurrent_puts_with_one_etag_succeed_once(server):
    path = f"/shelves/{generate_unique_id('shelf')}"
    headers = {"if-match": server.http.put(path, json={}).headers["etag"]}
    with ThreadPoolExecutor(8) as pool:
        responses = list(
            pool.map(lambda k: server.http.put(path, json={"k": k}, headers=headers), range(1, 9))
        )
    [accepted] = [response for response in responses if response.status_code != 412]
    assert server.get(path) == accepted.json()


def test_put_shelf_stores_rules_that_match_no_item_and_warns_until_one_does(server):
    path = f"/shelves/{generate_unique_id('shelf')}"
    shelf = {
        "category": ["drama", "Darma"],
        "pins": [{"item_id": "i1", "position": 1}, {"item_id": "launch", "position": 2}],
        "boosts": [{"filter": ["brand=Reed|Okk", "age_days<0"], "factor": 2}],
    }
    stored = server.http.put(path, json=shelf).raise_for_status().json()
    assert stored["warnings"] == [
        "pins[1].item_id: No item has the id 'launch'.",
        "category: No item matches category=Darma.",
        "boosts[0].filter: No item matches brand=Okk.",
    ]
    assert server.get(path) == stored == server.http.put(path, json=stored).json()
    server.put_items({"item_id": "launch", "categories": ["Darma"], "attributes": {"brand": "Okk"}})
    try:
        assert "warnings" not in server.get(path)
    finally:
        server.http.delete("/items/launch")
