"""Feeds, PATCH, search and costs, through two replicas that share one Redis."""

from itertools import cycle
from types import SimpleNamespace

import pytest
from harness import generate_unique_id, get_item_ids, wait_until
from typer.testing import CliRunner

from nextitem.cli import app
from nextitem.limits import MAX_ATTRIBUTES_BYTES

ADMIN_HEADERS = {"Authorization": "Bearer admin-key-for-tests"}
CLIENT_HEADERS = {"Authorization": "Bearer client-key-for-tests"}
TENT = {
    "item_id": "tent",
    "title": "Dome tent",
    "categories": ["Camping"],
    "available": True,
    "blocked": False,
    "attributes": {"price": 90, "colour": "green", "prices": {"DE": 99}},
}


@pytest.fixture(scope="module")
def replicas(create_service, shared_redis, tmp_path_factory):
    """Two servers with no model, where `old`, `tent` and `stove` have five users each."""
    directory, prefix = tmp_path_factory.mktemp("feeds"), generate_unique_id("t")
    settings = {"key_prefix": prefix, "api_key": "client-key-for-tests"}
    settings["admin_key"] = "admin-key-for-tests"

    def import_items(text, *options):
        (directory / "feed.csv").write_text(text)
        env = {"NEXTITEM_HOME": str(directory / "importer"), "NEXTITEM_KEY_PREFIX": prefix}
        env["NEXTITEM_REDIS_URL"] = shared_redis.url
        arguments = ["import", "--items", str(directory / "feed.csv"), *options]
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    with (
        create_service(directory / "first", **settings) as first,
        create_service(directory / "second", **settings) as second,
    ):
        first.http.headers = second.http.headers = ADMIN_HEADERS
        for _ in range(5):
            first.create_user("old", "tent", "stove")
        yield SimpleNamespace(first=first, second=second, import_items=import_items)


@pytest.fixture
def server(replicas):
    replicas.first.put_items(TENT, {"item_id": "stove", "title": "Gas stove", "available": True})
    return replicas.first


def patch_items(server, *updates):
    return server.http.patch("/items", json=updates)


def test_patch_merges_attributes_and_null_removes_one(server, replicas):
    update = {"item_id": "tent", "attributes": {"price": 70, "colour": None}}
    assert patch_items(server, update).json() == {"updated": 1}

    expected = TENT | {"attributes": {"price": 70, "prices": {"DE": 99}}}
    assert replicas.second.get("/items/tent") == expected
    assert get_item_ids(replicas.second.get("/trending", filter="price<80")) == ["tent"]


def test_patch_rejects_attributes_that_would_exceed_the_limit_once_merged(server):
    text = "x" * (MAX_ATTRIBUTES_BYTES * 2 // 3)
    patch_items(server, {"item_id": "tent", "attributes": {"a": text}}).raise_for_status()

    response = patch_items(server, {"item_id": "tent", "attributes": {"b": text}})

    assert response.status_code == 422
    assert "b" not in server.get("/items/tent")["attributes"]
    assert patch_items(server, {"item_id": "tent", "attributes": {"a": None, "b": text}}).is_success


def test_a_price_feed_changes_only_prices(server, replicas):
    replicas.import_items("sku,price,colour\ntent,75,\n")

    item = server.get("/items/tent")
    assert float(item["attributes"].pop("price")) == 75
    assert item == TENT | {"attributes": {"colour": "green", "prices": {"DE": 99}}}


def test_blocking_and_unblocking_an_unknown_id_leaves_it_absent(server):
    item_count = server.get("/catalogue")["items"]
    server.put_items({"item_id": "typo", "blocked": True})
    assert get_item_ids(server.get("/items", blocked=True)) == ["typo"]

    server.put_items({"item_id": "typo", "blocked": False})

    assert server.http.get("/items/typo").status_code == 404
    assert server.get("/catalogue")["items"] == item_count
    assert "typo" not in get_item_ids(server.get("/trending", k=100, explore=0.5))


@pytest.mark.parametrize("text", ["tents", "TENT", "Camping", "dome tents"])
def test_search_matches_plurals_and_categories(server, text):
    assert get_item_ids(server.get("/items", q=text)) == ["tent"]


def test_fields_accepts_a_dotted_name(server):
    [item] = server.get("/trending", filter="prices.DE>0", fields="prices.DE")["items"]
    assert item["attributes"] == {"prices.DE": 99}


def test_distinct_accepts_title(server):
    server.put_items({"item_id": "stove", "title": "DOME TENT"})

    assert {"tent", "stove"} <= set(get_item_ids(server.get("/trending")))
    assert (
        len({"tent", "stove"} & set(get_item_ids(server.get("/trending", distinct="title")))) == 1
    )


def test_get_item_returns_costs_only_to_the_admin_key(server, replicas):
    patch_items(server, {"item_id": "tent", "attributes": {"unitCost": 41}}).raise_for_status()
    replicas.import_items("id,cost_of_goods_sold\ntent,40\n")

    assert server.http.get("/items/tent", headers=CLIENT_HEADERS).json() == TENT
    assert {"unitCost", "cost_of_goods_sold"} <= server.get("/items/tent")["attributes"].keys()


def test_replicas_agree_on_a_filter_with_over_10000_attribute_names(server, replicas):
    for item_number in range(6):
        attributes = {f"a{item_number}-{number}": 1 for number in range(2_000)}
        patch_items(server, {"item_id": f"wide{item_number}", "attributes": attributes})
    patch_items(server, {"item_id": "tent", "attributes": {"latest": 1}}).raise_for_status()
    replicas.second.get("/items/tent")

    for replica in server, replicas.second:
        assert get_item_ids(replica.get("/trending", filter="latest=1")) == ["tent"]
        assert get_item_ids(replica.get("/items", filter="a5-1999=1")) == ["wide5"]


def test_stock_changes_reach_another_replica_throughout_a_rebuild(server, replicas):
    server.put_items(*({"item_id": f"bulk{n}", "title": f"Peg {n}"} for n in range(6_000)))
    availabilities = cycle([False, True])

    def change_stock_and_find_snapshot():
        available = next(availabilities)
        patch_items(server, {"item_id": "tent", "available": available}).raise_for_status()
        wait_until(lambda: ("tent" in get_item_ids(replicas.second.get("/trending"))) == available)
        return list(replicas.second.home.rglob("*.index"))

    wait_until(change_stock_and_find_snapshot, 120)
    change_stock_and_find_snapshot()
    assert replicas.second.get("/items", q="peg")["total"] == 6_000


def test_replace_makes_the_catalogue_complete_and_keeps_blocks_and_availability(server, replicas):
    server.put_items({"item_id": "stove", "available": False}, {"item_id": "fee", "blocked": True})
    assert "old" in get_item_ids(server.get("/trending"))  # it has a third of the events

    rows = "id,title,price\ntent,Dome tent,95\nstove,Gas stove,\nfee,Postage,3\n"
    replicas.import_items(rows, "--replace", "--force")

    for replica in server, replicas.second:
        wait_until(lambda replica=replica: get_item_ids(replica.get("/trending")) == ["tent"])
        assert replica.get("/catalogue")["complete"]
        assert list(replica.get("/items/tent")["attributes"]) == ["price"]
