"""Offline evaluation must score the same rankings that the service returns."""

from dataclasses import replace

import numpy as np
import pytest
from harness import Server, get_item_ids

from nextitem.model.bundle.registry import LocalRegistry
from nextitem.model.data.items import Item
from nextitem.model.data.roles import EventRole
from nextitem.model.recommender import Recommender
from nextitem.simulator import describe_item, simulate_shop
from nextitem.training.dataset import EventLog
from nextitem.training.evaluation.cases import build_cases
from nextitem.training.evaluation.replay import RecommenderUpdater, replay_cases
from nextitem.training.evaluation.report import evaluate_rankings
from nextitem.training.evaluation.split import Split
from nextitem.training.pipeline import TrainingOptions, train


class HttpObserver:
    def __init__(self, server, log):
        self.server, self.log = server, log

    def observe(self, events):
        log = self.log
        batch = [
            {
                "user_id": int(log.users[event]),
                "item_id": log.item_ids[log.items[event]],
                "timestamp": int(log.times[event]) // 1000,
                "type": EventRole(log.roles[event]).name.replace("UNDO", "remove_from_cart"),
                "event_id": int(event),
            }
            for event in events
        ]
        assert self.server.post("/events", batch)["accepted"] == len(batch)


@pytest.mark.usefixtures("main_list_only")
def test_a_replay_gives_the_same_scores_as_the_service(tmp_path):
    log = simulate_shop(users=200, items=120, events=5000).add_orders().log
    log, registry = replace(log, times=log.times // 1000 * 1000), LocalRegistry(tmp_path / "home")
    items = [Item(item_id, describe_item(n)[0]) for n, item_id in enumerate(log.item_ids)]
    test, options = Split.by_time(log).test, TrainingOptions(steps=20, width=32, window=16)
    manifest = train(log.truncate(test.case_starts), registry, options, catalogue=items)
    recommender = Recommender(registry.open(manifest.version))
    with Server(tmp_path / "home", sync_seconds=0) as server:
        server.put_items(*({"item_id": item.item_id, "title": item.title} for item in items))
        observers = [RecommenderUpdater(recommender, test, items), HttpObserver(server, log)]
        for _, batch in replay_cases(test, build_cases(test, "next", 40), observers):
            for case in batch:
                (expected,) = recommender.rank([case.build_query(log)])
                response = server.get(f"/recommend/{log.users[case.event]}")
                scores = [item["score"] for item in response["items"]]
                assert scores == pytest.approx(expected.scores, abs=2e-3)
                assert get_item_ids(response)[0] == expected.item_ids[0]


def test_leave_last_out_cases_over_http_give_the_reported_ndcg(make_model, tmp_path):
    rng, home = np.random.default_rng(0), tmp_path / "home"
    sequences = [
        [f"i{n % 80}" for n in user + rng.integers(1, 6, 9).cumsum()] for user in range(80)
    ]
    version = make_model(home, [sequence[:-2] for sequence in sequences], steps=20).version
    test = Split.leave_last_out(EventLog.from_sequences(sequences)).test
    recommenders = {"served": Recommender(LocalRegistry(home).open(version))}
    cases = build_cases(test, "next", 80)
    report = evaluate_rankings(test, cases, recommenders, {}, [], include_seen=False).report
    ndcg = 0
    with Server(home) as server:
        for *history, target in sequences:
            item_ids = get_item_ids(server.post("/recommend", {"history": history}))
            if target in item_ids:
                ndcg += 1 / np.log2(item_ids.index(target) + 2) / len(sequences)
    assert 0 < ndcg == pytest.approx(report.scores["served"]["ndcg@10"], abs=1e-4)
