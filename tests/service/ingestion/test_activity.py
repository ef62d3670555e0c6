"""GET /activity reports the events and rejections of every replica."""

import asyncio
from contextlib import suppress

import pytest
from harness import RedisServer, Server, generate_unique_id, wait_until

from nextitem.service.settings import Settings
from nextitem.service.storage import open_store
from nextitem.service.storage.activity_store import ActivityCounts, RecentEvent


@pytest.fixture(scope="module")
def key_prefix():
    return generate_unique_id("t")


@pytest.fixture(scope="module")
def replicas(create_service, tmp_path_factory, key_prefix):
    home = tmp_path_factory.mktemp("activity") / "home"
    with (
        create_service(home, key_prefix=key_prefix, history=3) as first,
        create_service(home, key_prefix=key_prefix, history=3) as second,
    ):
        yield first, second


def dump_recent_events(redis, key_prefix):
    return str(redis.execute_command("ZRANGE", f"{key_prefix}:{{activity}}:events", 0, -1))


def test_activity_reports_the_events_and_rejections_of_another_replica(replicas):
    first, second = replicas
    assert first.get("/activity")["last_event"] is None
    second.put_items({"item_id": "lantern"})
    second.get("/recommend/ada")
    purchase = {
        "user_id": "ada",
        "item_id": "lantern",
        "type": "Purchase",
        "value": 9,
        "event_id": 1,
    }
    misspelt = {"user_id": "ada", "item_id": "sku-9", "type": "purchse"}
    second.post("/events", [misspelt, misspelt, purchase, purchase])
    old_event = {"user_id": "ada", "item_id": "lantern", "timestamp": "2001-01-01"}
    assert second.post("/events", old_event) == {"accepted": 0, "duplicates": 0, "too_old": 1}
    second.post("/v1/batch", {"batch": [{"type": "page", "userId": "ada"}, 5]})
    for valid_count in (0, 1):
        second.http.post("/events", json=[misspelt] * valid_count + [{"user_id": "ada"}])
    second.http.post("/events", json={}, headers={"x-nextitem-console": "1"})

    def get_complete_activity():
        activity = first.get("/activity")
        return sum(rejection["count"] for rejection in activity["rejected"]) == 3 and activity

    activity = wait_until(get_complete_activity)
    total_names = ("stored", "duplicates", "too_old", "without_product", "not_in_catalogue")
    assert [activity[name] for name in total_names] == [3, 1, 1, 1, 2]
    assert [
        (event["item_id"], event["role"], event["value"], event["in_catalogue"])
        for event in activity["events"]
    ] == [("lantern", "purchase", 9, True), *[("sku-9", "view", None, False)] * 2]
    assert activity["types"] == [
        {"type": "purchse", "role": "view", "count": 2, "known": False},
        {"type": "Purchase", "role": "purchase", "count": 1, "known": True},
    ]
    assert [
        (
            rejection["route"],
            rejection["status"],
            rejection["detail"].split()[0],
            rejection["count"],
        )
        for rejection in activity["rejected"]
    ] == [("/events", 422, "item_id:", 2), ("/v1/batch", 200, "message:", 1)]
    assert activity["missing_items"] == [{"item_id": "sku-9", "count": 2}]
    first.put_items({"item_id": "sku-9"})
    activity = first.get("/activity")
    assert (activity["missing_items"], activity["not_in_catalogue"]) == ([], 0)


def test_erasure_removes_a_user_whom_another_replica_has_buffered(
    replicas, shared_redis, key_prefix
):
    first, second = replicas
    user_id, guest_id = first.create_user("i1"), first.create_user("i2")
    assert user_id in str(first.get("/activity"))
    assert user_id in dump_recent_events(shared_redis, key_prefix)
    first.post("/users/merge", {"source": guest_id, "target": user_id})
    second.post("/events", {"user_id": user_id, "item_id": "i3"})
    first.http.delete(f"/users/{user_id}").raise_for_status()
    for server in (first, second, first):
        text = str(server.get("/activity")) + dump_recent_events(shared_redis, key_prefix)
        assert user_id not in text and guest_id not in text


def test_a_full_redis_is_reported_and_an_erased_id_is_not_written_afterwards(tmp_path):
    with (
        RedisServer(tmp_path) as redis,
        Server(tmp_path / "home", redis_url=redis.url) as first,
        Server(tmp_path / "home", redis_url=redis.url) as second,
    ):
        redis.execute_command(
            "CONFIG", "SET", "slowlog-log-slower-than", 0, "slowlog-max-len", 10**6
        )
        user_id, other_id = first.create_user("i1"), second.create_user("i1")
        second.post("/events", {"user_id": user_id, "item_id": "i2"})
        redis.execute_command("CONFIG", "SET", "maxmemory", 1)
        assert second.http.post("/events", json={"user_id": "u", "item_id": "i"}).status_code == 503
        second.get("/activity")
        activity = wait_until(lambda: (body := first.get("/activity"))["problems"] and body)
        assert [problem["code"] for problem in activity["problems"]] == ["writes_refused"]
        assert [rejection["status"] for rejection in activity["rejected"]] == [503]

        first.http.delete(f"/users/{user_id}").raise_for_status()
        second.get("/activity")  # it checks its buffered users, as it does every second
        redis.execute_command("SLOWLOG", "RESET")  # as the compactor does, at an unknown time
        redis.execute_command("CONFIG", "SET", "maxmemory", 0)
        for server in (first, second):
            activity = server.get("/activity")
        assert activity["stored"] == 3
        assert [event["user_id"] for event in activity["events"]] == [other_id]

        assert user_id not in str(redis.execute_command("SLOWLOG", "GET", -1))

        def contains_user_id(path):
            with suppress(FileNotFoundError):  # a rewrite has replaced it
                return path.is_file() and user_id.encode() in path.read_bytes()

        wait_until(lambda: not any(map(contains_user_id, tmp_path.glob("appendonlydir/*"))))


def test_write_skips_events_that_were_checked_before_an_erasure(shared_redis, tmp_path):
    settings = Settings(
        home=tmp_path, redis_url=shared_redis.url, key_prefix=generate_unique_id("t")
    )
    counts, events = ActivityCounts(), [RecentEvent(1, "ada", "i1", None, None, None)]
    counts.counts["totals"]["stored"] = 1

    async def run_scenario():
        async with open_store(settings) as store:
            generation = await store.activity.get_generation()
            await store.activity.remove_users({"ada"})
            assert not await store.activity.write(counts, events, generation)
            assert await store.activity.read_events() == []
            assert await store.activity.write(counts, events, await store.activity.get_generation())
            assert await store.activity.read_events() == events
            _, stored = await store.activity.read_counts()
            assert stored.counts["totals"] == {"stored": 1}  # the retry added nothing

    asyncio.run(run_scenario())


def test_activity_stays_bounded_under_arbitrary_names(replicas, shared_redis, key_prefix):
    server, _ = replicas
    for batch_index in range(3):
        names = [f"{batch_index}-{index}" for index in range(700)]
        server.post("/events", [{"user_id": name, "item_id": name, "type": name} for name in names])
        for name in names[:30]:
            server.http.post("/events", json={"user_id": 1, "item_id": 1, name: 1})
        activity = server.get("/activity")
    assert [len(activity[name]) for name in ("events", "rejected", "missing_items")] == [50] * 3
    for key in shared_redis.execute_command("KEYS", f"{key_prefix}:{{activity}}:*"):
        assert shared_redis.execute_command("TTL", key) > 0
        if shared_redis.execute_command("TYPE", key) == b"zset":
            assert shared_redis.execute_command("ZCARD", key) <= 500
