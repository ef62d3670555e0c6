from dataclasses import replace

import numpy as np
import pytest

from nextitem.model.bundle.registry import LocalRegistry
from nextitem.model.data.histories import History, hash_item_ids
from nextitem.model.data.roles import EventRole
from nextitem.model.item_index.filters import InvalidRuleError
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender
from nextitem.times import DAY, HOUR, SECOND
from nextitem.training.dataset import EventLog
from nextitem.training.evaluation.cases import build_cases
from nextitem.training.evaluation.split import EvaluationSet
from nextitem.training.pipeline import TrainingOptions, train

OPTIONS = TrainingOptions(steps=20, width=16, window=8)
VIEW, CART, PURCHASE = EventRole.VIEW, EventRole.CART, EventRole.PURCHASE
START_TIME = 1_700_000_000 * SECOND


def create_shop_log(user_count):
    """Each user views along a cycle, carts the second item, and buys it at the end."""
    steps, roles = [0, 1, 1, 2, 3, 4, 5, 1], [VIEW, VIEW, CART, VIEW, VIEW, VIEW, VIEW, PURCHASE]
    sequences = [[f"i{(7 * user + step) % 60}" for step in steps] for user in range(user_count)]
    return replace(
        EventLog.from_sequences(sequences),
        times=START_TIME + np.arange(8 * user_count) * 60 * SECOND,
        roles=np.tile(np.uint8(roles), user_count),
    )


def train_recommender(log, home):
    manifest = train(log, LocalRegistry(home), OPTIONS)
    return Recommender(LocalRegistry(home).open(manifest.version)), manifest


def test_objective_purchase_ranks_what_is_bought_above_what_is_viewed_next(tmp_path):
    log = create_shop_log(400)
    recommender, manifest = train_recommender(log, tmp_path)
    query = Query(log.get_history(5))  # i0, i1, i1 in the cart, i2, i3
    default, purchase = recommender.rank([query, query._replace(objective="purchase")])
    assert (default.item_ids[0], purchase.item_ids[0]) == ("i4", "i1")
    ndcg = {name: scores["ndcg@10"] for name, scores in manifest.report.shelves["purchase"].items()}
    assert ndcg["served"] > 1.2 * max(ndcg["objective=next"], ndcg["best sellers"])
    assert manifest.report.shelves["purchase_new"]["served"]["cases"] == 80  # two for each user


@pytest.mark.usefixtures("main_list_only")
def test_objective_purchase_equals_the_default_for_a_log_of_orders(tmp_path):
    log = create_shop_log(200)
    log = replace(log, roles=np.full_like(log.roles, PURCHASE))
    recommender, _ = train_recommender(log, tmp_path)
    query = Query(log.get_history(5), seen="include")
    recommender.validate_query(query._replace(objective="purchase"))
    assert recommender.rank([query._replace(objective="purchase")]) == recommender.rank([query])


def test_objective_purchase_prefers_carted_items_if_there_are_too_few_examples(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("nextitem.training.scorer.trainer._MIN_EXAMPLES", 10**6)
    recommender, _ = train_recommender(create_shop_log(20), tmp_path)
    keys, times = hash_item_ids(["i9", "i30"]), np.full(2, START_TIME)
    queries = [
        Query(History(keys, times, np.uint8(roles)), objective="purchase", candidates=["i9"])
        for roles in ([CART, VIEW], [VIEW, VIEW])
    ]
    recommender.validate_query(queries[0])
    carted, viewed = recommender.rank(queries)
    assert carted.scores[0] > viewed.scores[0] + 1


@pytest.mark.usefixtures("main_list_only")
def test_objective_purchase_is_rejected_for_a_log_without_purchases(tmp_path):
    log = create_shop_log(30)
    recommender, _ = train_recommender(replace(log, roles=np.zeros_like(log.roles)), tmp_path)
    with pytest.raises(InvalidRuleError, match="purchase"):
        recommender.validate_query(Query(objective="purchase"))


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("purchase", {1: "ab", 2: "ab", 4: "c", 5: "d"}),
        ("purchase_new", {1: "ab", 2: "b", 4: "c", 5: "d"}),
    ],
)
def test_purchase_cases_target_the_users_next_order_within_a_week(task, expected):
    events = [
        ("x", VIEW, -8 * DAY),
        ("a", VIEW, 0),
        ("a", PURCHASE, HOUR),
        ("b", PURCHASE, HOUR),
        ("c", PURCHASE, DAY),
        ("d", PURCHASE, 30 * DAY),
        ("e", VIEW, 31 * DAY),
    ]
    item_ids, roles, times = zip(*events, ("f", PURCHASE, 31 * DAY), strict=True)
    log = EventLog.from_sequences([item_ids[:-1], item_ids[-1:]])  # "f" is another user's
    log = replace(log, times=START_TIME + np.array(times), roles=np.uint8(roles))
    starts = np.array([0, 8])
    cases = build_cases(EvaluationSet("time", log, starts, starts), task, 100)
    targets = {
        case.event: "".join(log.item_ids[item] for item in case.target_items) for case in cases
    }
    assert targets == expected
