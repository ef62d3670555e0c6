"""The catalogue over HTTP, and the exports that read it, on one server with a trained model."""

import csv
import shutil

import pytest
from harness import generate_unique_id, get_item_ids
from typer.testing import CliRunner

from nextitem.cli import app

ITEMS = [
    {
        "item_id": f"i{n}",
        "title": f"Thing {n}" if n != 4 else "=1+1",
        "categories": ["Sci-Fi" if n % 2 else "Drama"],
        "available": True,
        "blocked": False,
        "attributes": {"price": n, "family": f"f{n // 2}", "ean": 2**70 + n},
    }
    for n in range(50)
]


@pytest.fixture(scope="module")
def run_command(shared_redis, tmp_path_factory, models):
    """Run a command on the server's store, or on another."""
    home = shutil.copytree(models.home, tmp_path_factory.mktemp("catalogue") / "home")

    def run_command(*arguments, status=0, **overrides):
        settings = {
            "home": str(home),
            "redis_url": shared_redis.url,
            "key_prefix": run_command.prefix,
        }
        env = {f"NEXTITEM_{name.upper()}": value for name, value in (settings | overrides).items()}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    run_command.home, run_command.prefix = home, generate_unique_id("t")
    return run_command


@pytest.fixture(scope="module")
def service(create_service, run_command):
    """User u{n} has viewed i{n}, i{n+1} and i{n+2}, so i{n+3} is expected next."""
    with create_service(run_command.home, key_prefix=run_command.prefix) as server:
        events = [
            {"user_id": f"u{n}", "item_id": f"i{(n + step) % 50}", "timestamp": 1.7e9 + step}
            for n in range(50)
            for step in range(3)
        ]
        server.post("/events", events)
        yield server


@pytest.fixture
def server(service):
    service.put_items(*ITEMS)
    return service


def get_all_pages(server, **options):
    pages = [server.get("/items", **options)]
    while pages[-1]["cursor"]:
        pages.append(server.get("/items", **options, cursor=pages[-1]["cursor"]))
    results = [item for page in pages for item in page["items"]]
    assert pages[0]["total"] == len(results)
    return results


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_block_survives_a_deletion_and_a_put(server):
    def is_listed():
        return "i3" in get_item_ids(server.get("/recommend/u0", k=50))

    server.put_items({"item_id": "i3", "blocked": True})
    assert not is_listed()
    server.http.delete("/items/i3").raise_for_status()
    server.put_items({"item_id": "i3", "title": "Postage", "available": True})
    assert not is_listed()
    assert server.get("/items/i3")["blocked"]
    assert get_item_ids(server.get("/items", blocked=True)) == ["i3"]
    server.put_items({"item_id": "i3", "blocked": False})
    assert is_listed()


def test_unblocking_does_not_restore_a_deleted_item(server):
    server.put_items({"item_id": "i3", "blocked": True})
    server.http.delete("/items/i3").raise_for_status()
    server.put_items({"item_id": "i3", "blocked": False})
    assert get_item_ids(server.get("/items", blocked=True)) == []
    assert "i3" not in get_item_ids(server.get("/recommend/u0", k=50))


def test_a_category_filter_is_case_insensitive(server):
    results = get_item_ids(server.get("/recommend/u0", category="Sci-Fi"))
    assert len(results) == 10
    assert get_item_ids(server.get("/recommend/u0", category="sci-fi")) == results
    assert get_item_ids(server.get("/recommend/u0", filter="category=SCI-FI")) == results


def test_a_changed_attribute_shows_in_the_next_list(server):
    server.put_items({"item_id": "i30", "attributes": {"price": -1, "ean": 2**70}})
    [item] = server.get("/recommend/u0", filter="price<0", fields="price,ean")["items"]
    assert (item["item_id"], item["attributes"]) == ("i30", {"price": -1, "ean": 2**70})


def test_get_items_pages_contain_each_item_once(server):
    assert get_all_pages(server, limit=7) == sorted(ITEMS, key=lambda item: item["item_id"])
    filtered = get_all_pages(server, limit=2, category="sci-fi", filter="price<9")
    assert [item["item_id"] for item in filtered] == ["i1", "i3", "i5", "i7"]
    assert len(get_all_pages(server, limit=4, q="thing 1")) == 14
    for query in ("cursor=nonsense", "filter=prise<5", "filter=price", "max_price=5"):
        assert server.http.get(f"/items?{query}").status_code == 422
    assert server.get("/items", _t=1)["total"] == 50


def test_get_catalogue_lists_fields_and_categories(server):
    summary = server.get("/catalogue")
    assert (summary["items"], summary["blocked"], summary["complete"]) == (50, 0, True)
    assert summary["categories"] == [{"name": name, "items": 25} for name in ("Drama", "Sci-Fi")]
    fields = {field["name"]: field for field in summary["fields"]}
    assert (fields["price"]["type"], fields["price"]["values"]) == ("number", 50)
    assert "f0" in fields["family"]["examples"]


def test_export_recommendations_equals_the_http_responses(server, run_command, tmp_path):
    pin = {"item_id": "i4", "position": 2}
    shelf = {"k": 4, "filter": ["price<40"], "distinct": "family", "pins": [pin]}
    server.http.put("/shelves/email", json=shelf).raise_for_status()
    options = {"shelf": "email", "filter": "price>1", "exclude": "i9", "fields": "price"}
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    run_command("export", "recommendations", tmp_path / "out.csv", *flags)

    exported = read_rows(tmp_path / "out.csv")
    assert len(exported) == 200
    for user in ("u10", "u6", "u38"):
        user_rows = [row for row in exported if row["user_id"] == user]
        served = server.get(f"/recommend/{user}", **options)["items"]
        assert [(row["item_id"], row["attributes.price"]) for row in user_rows] == [
            (item["item_id"], str(item["attributes"]["price"])) for item in served
        ]
        assert (user_rows[1]["rank"], user_rows[1]["title"]) == ("2", "'=1+1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["recommendations", "--filter", "prise<5"], "Did you mean 'price'"),
        (["recommendations", "--filter", "price"], "--filter: 'price' has no operator"),
        (["recommendations", "--shelf", "nowhere"], "no shelf named 'nowhere'"),
        (["audience", "--item", "nothing"], "has the item 'nothing'"),
    ],
)
def test_an_invalid_export_names_the_error_and_writes_nothing(
    server, run_command, tmp_path, arguments, message
):
    assert message in run_command("export", *arguments, tmp_path / "out.csv", status=1)
    assert list(tmp_path.iterdir()) == []


def test_export_audience_ranks_users_for_an_unavailable_item(server, run_command, tmp_path):
    server.put_items({"item_id": "i20", "available": False})
    disliking_user = server.create_user("i17", "i18", "i19")
    server.post("/events", {"user_id": disliking_user, "item_id": "i20", "type": "dislike"})
    try:
        run_command("export", "audience", tmp_path / "out.csv", "--item", "i20", "-k", 5)
    finally:
        server.http.delete(f"/users/{disliking_user}").raise_for_status()
    results = read_rows(tmp_path / "out.csv")
    assert [row["rank"] for row in results] == list("12345")
    assert results[0]["user_id"] == "u17"
    assert disliking_user not in [row["user_id"] for row in results]
    assert sorted(results, key=lambda row: -float(row["score"])) == results


@pytest.mark.parametrize("name", ["items.csv", "items.parquet"])
def test_exported_items_import_to_the_same_catalogue(server, run_command, tmp_path, name):
    server.put_items(
        {"item_id": "i1", "blocked": True, "available": False, "categories": ["a|b", "c, d > e"]},
        {"item_id": "i2", "blocked": True},
        {"item_id": "i5", "title": None, "categories": [], "attributes": {}},
        {"item_id": "i6", "title": "'=two\nlines ", "attributes": {"a": {"b": [None, "007"]}}},
    )
    for item_id in ("i2", "i3"):
        server.http.delete(f"/items/{item_id}").raise_for_status()
    assert "Left out 1 deleted" in run_command("export", "items", tmp_path / name)
    run_command("export", "items", tmp_path / f"all-{name}", "--deleted")
    other_prefix = generate_unique_id("t")
    run_command("import", "--items", tmp_path / f"all-{name}", key_prefix=other_prefix)

    run_command("export", "items", tmp_path / "before.csv", "--deleted")
    run_command("export", "items", tmp_path / "after.csv", "--deleted", key_prefix=other_prefix)
    before, after = (
        {row["item_id"]: row for row in read_rows(tmp_path / file)}
        for file in ("before.csv", "after.csv")
    )
    assert before == after
    assert (after["i2"]["blocked"], after["i2"]["deleted"], len(after)) == ("true", "true", 50)
