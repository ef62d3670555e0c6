"""Experiments and the holdout, over HTTP."""

import time
from collections import Counter, defaultdict
from datetime import UTC, datetime

import pytest
from harness import RedisServer, Server, generate_unique_id, get_item_ids, wait_until

from nextitem.service.analytics.experiments import (
    ArmAssigner,
    Experiment,
    ExperimentConfig,
    create_holdout,
)

EQUAL_ARMS = [{"name": "control", "share": 0.5}, {"name": "other", "share": 0.5}]


class ExperimentClient:
    """A running experiment on a new shelf of 5 items, a new shelf of 3 and an external system."""

    def __init__(self, server, metric="revenue_per_user"):
        self.server, self.name = server, generate_unique_id("experiment")
        self.path = f"/experiments/{self.name}"
        self.shelf, self.short_shelf = generate_unique_id("long"), generate_unique_id("short")
        for shelf, k in (self.shelf, 5), (self.short_shelf, 3):
            server.http.put(f"/shelves/{shelf}", json={"k": k}).raise_for_status()
        arms = [
            {"name": "control", "share": 0.4},
            {"name": "short", "share": 0.3, "shelf": self.short_shelf},
            {"name": "vendor", "share": 0.3, "external": True},
        ]
        self.config = {"shelf": self.shelf, "metric": metric, "arms": arms}
        server.http.put(self.path, json=self.config).raise_for_status()

    def request_list(self, user_id):
        return self.server.get(f"/recommend/{user_id}", shelf=self.shelf)

    def enrol_users(self, user_count):
        """Return the lists of new users, by arm and by user."""
        lists = defaultdict(dict)
        for user_id in [generate_unique_id() for _ in range(user_count)]:
            response = self.request_list(user_id)
            lists[response["experiment"]["arm"]][user_id] = response
        return lists

    def get_arms(self):
        return {arm["name"]: arm for arm in self.server.get(self.path)["arms"]}

    def sum_arms(self, *fields):
        arms = self.get_arms().values()
        return tuple(sum(arm[field] for arm in arms) for field in fields)


@pytest.fixture
def experiment(trained_server):
    client = ExperimentClient(trained_server)
    yield client
    trained_server.http.delete(client.path).raise_for_status()


def build_purchase(user_id, value, **fields):
    return {"user_id": user_id, "item_id": "i9", "type": "purchase", "value": value, **fields}


def test_assign_user_follows_the_shares_and_is_independent_between_experiments():
    config = ExperimentConfig.model_validate(
        {"shelf": "s", "metric": "click_rate", "arms": EQUAL_ARMS}
    )
    first, second = (
        ArmAssigner("e", Experiment(id=f"100000000{n}", config=config)) for n in (1, 2)
    )
    holdout = ArmAssigner("holdout", create_holdout(0.5))
    cells = Counter(
        (
            first.assign_user(user).arm,
            second.assign_user(user).arm,
            holdout.assign_user(user).held_out,
        )
        for user in map(str, range(16_000))
    )
    assert list(cells.values()) == pytest.approx([2_000] * 8, rel=0.08)


def test_each_arm_serves_its_own_shelf_and_keeps_its_users(trained_server, experiment):
    lists = experiment.enrol_users(60)
    for arm, item_count in {"control": 5, "short": 3, "vendor": 0}.items():
        assert lists[arm]
        for user_id, response in lists[arm].items():
            expected = {"name": experiment.name, "arm": arm}
            assert (len(response["items"]), response["experiment"]) == (item_count, expected)
            assert experiment.request_list(user_id)["experiment"] == expected
        result = experiment.get_arms()[arm]
        assert (result["users"], result["lists"]) == (len(lists[arm]), 2 * len(lists[arm]))

    assert "experiment" not in trained_server.get(
        "/trending", shelf=experiment.shelf
    )  # it has no user
    [report] = trained_server.get("/reports", shelf=experiment.short_shelf)["rows"]
    assert report["lists"] == 2 * len(lists["short"])


def test_page_applies_the_arm_to_its_shelf_and_fills_its_other_lists(trained_server, experiment):
    lists = experiment.enrol_users(60)
    for arm, item_count in {"control": 5, "short": 3, "vendor": 0}.items():
        user_id = next(iter(lists[arm]))
        for other_lists in ([], [{"k": 4}]):
            body = {"user_id": user_id, "lists": [{"shelf": experiment.shelf}, *other_lists]}
            first, *others = trained_server.post("/pages", body)["lists"]
            assert (len(first["items"]), first["experiment"]["arm"]) == (item_count, arm)
            assert [len(other["items"]) for other in others] == [4] * len(other_lists)
        preview = trained_server.post(
            "/console/preview", {"user_id": user_id, "shelf": experiment.shelf}
        )
        assert len(preview["items"]) == 5


@pytest.mark.parametrize("metric", ["revenue_per_user", "conversion_rate", "click_rate"])
def test_result_has_each_arms_value_lift_and_verdict(trained_server, metric):
    experiment = ExperimentClient(trained_server, metric)
    assert [arm["verdict"] for arm in experiment.get_arms().values()] == [None, *["too_early"] * 2]
    lists, events, rates = experiment.enrol_users(400), [], {}
    for arm, stride in {"control": 4, "short": 4, "vendor": 1}.items():
        buyers = list(lists[arm].items())[::stride]
        rates[arm] = len(buyers) / len(lists[arm])
        for user_id, response in buyers:
            item_id = (get_item_ids(response) or ["from-vendor"])[0]
            list_id = response["recommendation_id"]
            events.append(build_purchase(user_id, 10, item_id=item_id, recommendation_id=list_id))
    trained_server.post("/events", events)

    arms, scale = experiment.get_arms(), 10 if metric == "revenue_per_user" else 1
    for name, rate in rates.items():
        assert arms[name]["value"] == pytest.approx(scale * rate)
        assert arms[name]["revenue"] == pytest.approx(10 * rate * len(lists[name]))
    assert [arm["verdict"] for arm in arms.values()] == [None, "unclear", "gain"]
    assert arms["vendor"]["lift"] == pytest.approx(1 / rates["control"] - 1)
    assert (
        0 < arms["vendor"]["interval"][0] < arms["vendor"]["lift"] < arms["vendor"]["interval"][1]
    )
    assert not trained_server.get(experiment.path)["sample_ratio_mismatch"]


def test_purchases_count_from_the_users_first_list(trained_server, experiment):
    user_id = generate_unique_id()
    trained_server.post(
        "/events", [build_purchase(user_id, 1), build_purchase(generate_unique_id(), 2)]
    )
    experiment.request_list(user_id)
    trained_server.post("/events", build_purchase(user_id, 40, item_id="i8"))
    trained_server.post("/events", {"user_id": user_id, "item_id": "i9", "type": "refund"})
    trained_server.post(
        "/events", {"user_id": user_id, "item_id": "i8", "type": "refund", "value": 10}
    )
    experiment.request_list(user_id)
    assert experiment.sum_arms("users", "purchases", "revenue") == (1, 1, 30)


def test_merged_users_count_once_in_the_arm_of_their_first_list(trained_server, experiment):
    lists = experiment.enrol_users(1)
    [(arm, [visitor])] = lists.items()
    account = generate_unique_id()
    experiment.request_list(account)
    trained_server.post("/users/merge", {"source": visitor, "target": account})
    trained_server.post("/events", build_purchase(account, 25))
    assert experiment.sum_arms("users") == (1,)
    assert experiment.get_arms()[arm].items() >= {"users": 1, "revenue": 25}.items()


@pytest.mark.parametrize("is_flushed", [True, False])
def test_erasure_deletes_a_users_enrolment(trained_server, shared_redis, experiment, is_flushed):
    user_id = generate_unique_id()
    experiment.request_list(user_id)
    if is_flushed:
        assert experiment.sum_arms("users") == (1,)
        assert shared_redis.execute_command("KEYS", f"*{user_id}*")
    trained_server.http.delete(f"/users/{user_id}").raise_for_status()
    experiment.get_arms()
    assert shared_redis.execute_command("KEYS", f"*{user_id}*") == []


def test_result_flags_arm_sizes_that_contradict_their_shares(trained_server, experiment):
    lists = experiment.enrol_users(200)
    first, *others = lists["control"]
    for user_id in others:
        trained_server.post("/users/merge", {"source": user_id, "target": first})
    assert trained_server.get(experiment.path)["sample_ratio_mismatch"]


def test_result_lists_a_change_to_an_arms_shelf(trained_server, experiment):
    path = f"/shelves/{experiment.short_shelf}"
    trained_server.http.put(path, json={"k": 3}).raise_for_status()
    assert trained_server.get(experiment.path)["shelf_changes"] == []

    start_time = datetime.now(UTC)
    trained_server.http.put(path, json={"k": 2}).raise_for_status()
    [change] = trained_server.get(experiment.path)["shelf_changes"]
    assert change["shelf"] == experiment.short_shelf
    assert datetime.fromisoformat(change["changed_at"]) >= start_time


def test_stop_ends_the_split_freezes_the_result_and_releases_the_shelves(
    trained_server, experiment
):
    user_id = next(iter(experiment.enrol_users(40)["vendor"]))
    trained_server.post("/events", build_purchase(user_id, 7))
    assert trained_server.http.delete(f"/shelves/{experiment.short_shelf}").status_code == 409

    result = trained_server.post(f"{experiment.path}/stop", None)
    assert (result["status"], result["arms"][2]["revenue"]) == ("stopped", 7)
    response = experiment.request_list(user_id)
    assert (len(response["items"]), response.get("experiment")) == (5, None)
    trained_server.post("/events", build_purchase(user_id, 9))
    assert trained_server.http.delete(f"/shelves/{experiment.short_shelf}").status_code == 204
    assert trained_server.post(f"{experiment.path}/stop", None) == result
    assert result in trained_server.get("/experiments")["experiments"]


def test_put_is_idempotent_and_delete_discards_the_result(trained_server, experiment):
    experiment.enrol_users(3)
    trained_server.http.put(experiment.path, json=experiment.config).raise_for_status()
    assert experiment.sum_arms("users") == (3,)

    trained_server.http.delete(experiment.path).raise_for_status()
    assert trained_server.http.get(experiment.path).status_code == 404
    trained_server.http.put(experiment.path, json=experiment.config).raise_for_status()
    assert experiment.sum_arms("users") == (0,)


@pytest.mark.parametrize(
    ("name", "changes", "status", "detail"),
    [
        ("new", {"shelf": "absent"}, 422, "shelf: There is no shelf named absent"),
        ("new", {"metric": "joy"}, 422, "metric:"),
        ("new", {"arms": EQUAL_ARMS[:1]}, 422, "arms:"),
        ("new", {"arms": EQUAL_ARMS[:1] * 2}, 422, "different name"),
        ("new", {"arms": [*EQUAL_ARMS, {"name": "c", "share": 0.1}]}, 422, "add up to 1.1"),
        ("new", {"arms": [arm | {"shelf": "absent"} for arm in EQUAL_ARMS]}, 422, "arms[0].shelf"),
        (
            "new",
            {"arms": [arm | {"shelf": "s", "external": True} for arm in EQUAL_ARMS]},
            422,
            "not both",
        ),
        ("new", {}, 409, "is running on"),
        ("holdout", {}, 409, "NEXTITEM_HOLDOUT"),
        (None, {"arms": EQUAL_ARMS}, 409, "another definition"),
    ],
)
def test_put_rejects_an_invalid_experiment(
    trained_server, experiment, name, changes, status, detail
):
    path = f"/experiments/{name or experiment.name}"
    response = trained_server.http.put(path, json=experiment.config | changes)
    assert response.status_code == status
    assert detail in response.json()["detail"]


@pytest.fixture(scope="module")
def holdout_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), fsync="always") as redis:
        yield redis


@pytest.fixture
def holdout_settings(holdout_redis):
    return {"redis_url": holdout_redis.url, "key_prefix": generate_unique_id("t"), "holdout": 0.3}


def test_holdout_serves_trending_to_a_stable_share_and_reports_the_lift(models, holdout_settings):
    with Server(models.home, **holdout_settings) as server:
        users = range(200)
        server.post("/events", [{"user_id": user, "item_id": "i1"} for user in users])
        lists = [server.get(f"/recommend/{user}") for user in users]
        held_out = [user for user in users if lists[user]["source"] == "trending"]
        assert held_out == [user for user in users if lists[user].get("held_out")]
        assert 40 < len(held_out) < 80
        assert all("i1" not in get_item_ids(lists[user]) for user in held_out)
        clicks = [
            {
                "user_id": user,
                "item_id": get_item_ids(lists[user])[0],
                "recommendation_id": lists[user]["recommendation_id"],
            }
            for user in users
            if user not in held_out or user in held_out[::4]
        ]
        purchases = [build_purchase(user, 10 if user in held_out else 30) for user in users]
        refund = {"user_id": held_out[0], "item_id": "i9", "type": "refund"}
        server.post("/events", [*clicks, *purchases, refund])

        previews = [server.post("/console/preview", {"user_id": user}) for user in users[:50]]
        assert [body["source"] for body in previews] == [body["source"] for body in lists[:50]]
        stats = server.get("/stats")
        [experiment] = server.get("/experiments")["experiments"]

    traffic, result, held_out_count = stats["traffic"], stats["holdout"], len(held_out)
    assert traffic["lists"] == 200  # previews are not impressions
    sources = {row["source"]: row["impressions"] for row in stats["click_rates"]}
    assert sources == {"holdout": held_out_count, "model": 200 - held_out_count}
    assert (traffic["held_out"], traffic["fallbacks"]) == (held_out_count, 0)
    assert result["held_out"]["impressions"] == result["held_out"]["users"] == held_out_count
    assert result["served"]["impressions"] == 200 - held_out_count
    assert result["lift"] == pytest.approx(held_out_count / len(held_out[::4]) - 1)
    assert 0 < result["interval"][0] < result["lift"] < result["interval"][1]
    assert result["held_out"]["revenue"] == 10 * (held_out_count - 1)
    assert result["served"]["revenue_per_user"] == 30
    assert result["revenue_interval"][0] < 2 < result["revenue_interval"][1]
    assert result["verdict"] == result["revenue_verdict"] == "gain"
    assert (experiment["name"], experiment["built_in"]) == ("holdout", True)
    assert experiment["arms"][1]["interval"] == result["revenue_interval"]


def test_no_user_or_list_is_lost_while_redis_refuses_writes(
    models, holdout_redis, holdout_settings
):
    with Server(models.home, **holdout_settings) as server:
        holdout_redis.execute_command("CONFIG", "SET", "min-replicas-to-write", 1)
        try:
            for user in range(40):
                server.get(f"/recommend/{user}")
                time.sleep(0.05)
        finally:
            holdout_redis.execute_command("CONFIG", "SET", "min-replicas-to-write", 0)
        wait_until(lambda: server.http.post("/events", json=build_purchase(0, 100)).is_success)
        arms = server.get("/experiments/holdout")["arms"]
    totals = [sum(arm[field] for arm in arms) for field in ("users", "lists", "revenue")]
    assert totals == [40, 40, 100]


def test_replicas_agree_on_arms_and_count_each_user_once(models, holdout_settings):
    with (
        Server(models.home, **holdout_settings) as first,
        Server(models.home, **holdout_settings) as second,
    ):
        experiment = ExperimentClient(first)
        lists = experiment.enrol_users(60)
        experiment.server = second
        second.get(experiment.path)
        for arm, responses in lists.items():
            for user_id, response in responses.items():
                repeated = experiment.request_list(user_id)
                assert repeated["experiment"]["arm"] == arm
                assert repeated.get("held_out") == response.get("held_out")
                second.post("/events", build_purchase(user_id, 1))
        wait_until(lambda: experiment.sum_arms("users", "lists", "revenue") == (60, 120, 60))
        holdout_arms = second.get("/experiments/holdout")["arms"]
    assert sum(arm["users"] for arm in holdout_arms) == 60 - len(lists["vendor"])
