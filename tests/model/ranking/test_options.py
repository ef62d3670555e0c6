"""Pages, `seen=purchased`, `objective`, `weight_by` and `personalization`."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from cyclic_dataset import ITEMS, NOW, rank_history, set_popularity

from nextitem.model.bundle.artifacts import ModelArtifacts
from nextitem.model.data.histories import History, hash_item_ids
from nextitem.model.data.items import Item
from nextitem.model.data.roles import EventRole
from nextitem.model.item_index.filters import InvalidRuleError, parse_filter_expression
from nextitem.model.ranking.query import Pin, Query
from nextitem.model.ranking.scorer import Scorer
from nextitem.model.recommender import Recommender
from nextitem.times import SECOND

OTHER_IDS = [f"p{number}" for number in range(2000)]


def create_history(*events):
    """Return the history of (item id, role) pairs."""
    keys, roles = hash_item_ids(item_id for item_id, _ in events), [role for _, role in events]
    return History.from_events(keys, NOW + np.arange(len(keys)) * SECOND, np.array(roles, np.uint8))


@pytest.fixture(scope="module")
def recommender(bundle):
    recommender = Recommender(bundle)
    recommender.update_catalogue(
        Item(
            item_id,
            f"type{n % 50}",
            [],
            True,
            {"margin": n % 9 + 1, "family": n % 70, "brand": "x"},
        )
        for n, item_id in enumerate(ITEMS + OTHER_IDS)
    )
    rng = random.Random(0)
    set_popularity(recommender, [(item_id, NOW) for item_id in rng.choices(OTHER_IDS, k=9000)])
    return recommender


@pytest.mark.parametrize("seed", range(5))
def test_rank_pages_fills_every_list_and_repeats_no_item(recommender, seed):
    rng, history = random.Random(seed), History.from_item_ids(ITEMS[3:7], NOW)
    options = [{}, {}, {"trending": True}, {"similar_to": "i9"}, {"together": ["i9"]}]
    options += [{"distinct": "family"}, {"pins": (Pin("i7", 2),)}, {"explain": True}]
    options += [{"filters": (parse_filter_expression("margin=3"),)}, {"diversity": 0.5}]
    pages = [[Query(history, k=15, **rng.choice(options)) for _ in range(12)] for _ in range(2)]
    for page, rankings in zip(pages, recommender.rank_pages(pages), strict=True):
        assert rankings[0] == recommender.rank(page[:1])[0]
        assert len({item_id for ranking in rankings for item_id in ranking.item_ids}) == 12 * 15
        assert all(ranking.has_more for ranking in rankings)


def test_rank_pages_gives_a_later_list_the_best_remaining_items(recommender):
    query = Query(History.from_item_ids(ITEMS[3:7], NOW), k=4, candidates=[*ITEMS[7:12], "x", "y"])
    ((first, second, third),) = recommender.rank_pages([[query] * 3])
    assert first.item_ids + second.item_ids == recommender.rank([query._replace(k=9)])[0].item_ids
    assert third.item_ids == []


def test_rank_pages_splits_one_ranking_between_equal_queries(recommender):
    query = Query(History.from_item_ids(ITEMS[3:7], NOW), k=5)
    (rankings,), (expected,) = (
        recommender.rank_pages([[query] * 3]),
        recommender.rank([query._replace(k=15)]),
    )
    assert [item_id for ranking in rankings for item_id in ranking.item_ids] == expected.item_ids
    assert [score for ranking in rankings for score in ranking.scores] == expected.scores
    assert b"".join(ranking.keys for ranking in rankings) == expected.keys


def test_rank_pages_runs_the_network_once_for_one_history(bundle, monkeypatch):
    artifacts, sequence_counts = ModelArtifacts.load(bundle), []
    encode = artifacts.encoder.encode

    def record_call(offsets, *events):
        sequence_counts.append(np.count_nonzero(np.diff(offsets)))
        return encode(offsets, *events)

    monkeypatch.setattr(artifacts.encoder, "encode", record_call)
    history = History.from_item_ids(ITEMS[3:7])
    options = [{}, {"k": 20}, {"seen": "only"}, {"trending": True}, {"k": 15}, {"similar_to": "i1"}]
    Recommender(artifacts).rank_pages([[Query(history, **option) for option in options]])
    assert sequence_counts == [1]


@pytest.mark.parametrize("options", [{}, {"trending": True}, {"candidates": [*ITEMS, "x", "y"]}])
def test_seen_purchased_lists_only_unreturned_purchases(recommender, options):
    view, purchase = EventRole.VIEW, EventRole.PURCHASE
    history = create_history(
        *[("i1", purchase), ("i2", purchase), ("i2", EventRole.REFUND), ("i3", EventRole.CART)],
        *[("x", view), ("i4", view), ("i5", view)] * 400,
    )
    assert recommender.rank([Query(history, seen="purchased", **options)])[0].item_ids == ["i1"]


def test_objective_purchase_is_rejected_without_a_purchase_scorer(recommender):
    with pytest.raises(InvalidRuleError, match="objective=purchase"):
        recommender.validate_query(Query(objective="purchase"))


def test_objective_purchase_uses_the_purchase_scorer_and_includes_seen_items(bundle):
    artifacts = ModelArtifacts.load(bundle)
    scorers = {**artifacts.scorers, "purchase": Scorer.from_weights({"repeat_carted": 9})}
    recommender = Recommender(replace(artifacts, scorers=scorers))
    query = Query(
        create_history(("i3", EventRole.CART), ("i4", EventRole.VIEW)), objective="purchase"
    )
    recommender.validate_query(query)
    assert recommender.rank([query])[0].item_ids[0] == "i3"
    assert "i3" not in recommender.rank([query._replace(seen="exclude")])[0].item_ids
    assert recommender.rank([query._replace(objective="next")])[0].item_ids[0] == "i5"


@pytest.mark.parametrize("options", [{"trending": True}, {"similar_to": "i9"}, {}])
def test_objective_purchase_favors_items_that_convert_in_lists_with_no_history(bundle, options):
    artifacts = ModelArtifacts.load(bundle)
    purchase_counts = np.zeros(40, np.float32)
    purchase_counts[artifacts.embeddings.item_ids.index("i12")] = 60
    counts = replace(artifacts.counts, purchase_counts=purchase_counts)
    recommender = Recommender(replace(artifacts, counts=counts))
    assert rank_history(recommender, **options).item_ids[0] != "i12"
    ranking = rank_history(recommender, objective="purchase", explain=True, **options)
    assert ranking.item_ids[0] == "i12"
    assert sum(ranking.explanations[0].signals.values()) == pytest.approx(
        ranking.scores[0], abs=2e-3
    )


@pytest.mark.parametrize("weight", [0, 0.5, 1])
def test_weight_by_multiplies_the_odds_by_a_power_of_the_ratio_to_the_median(bundle, weight):
    recommender, margins = Recommender(bundle), {"i7": 1, "i8": 4, "i9": 16, "i10": -2, "i11": None}
    recommender.update_catalogue(
        Item(item_id, attributes={"margin": margins.get(item_id, 4)}) for item_id in ITEMS
    )
    unweighted = rank_history(recommender, ITEMS[3:7], k=40)
    ranking = rank_history(
        recommender, ITEMS[3:7], k=40, weight_by="margin", weight=weight, explain=True
    )
    ratios = {"i7": 1 / 4, "i9": 4, "i10": 0.01}
    for item_id, score, explanation in zip(
        ranking.item_ids, ranking.scores, ranking.explanations, strict=True
    ):
        expected = weight * math.log(ratios.get(item_id, 1))
        unweighted_score = unweighted.scores[unweighted.item_ids.index(item_id)]
        assert score - unweighted_score == pytest.approx(expected, abs=1e-3)
        assert explanation.signals.get("weight", 0) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("field", ["brand", "margn"])
def test_weight_by_rejects_a_field_that_is_not_numeric(recommender, field):
    with pytest.raises(InvalidRuleError, match=field):
        recommender.validate_query(Query(weight_by=field))


@pytest.mark.parametrize("personalization", [0, 0.3, 1])
def test_personalization_blends_the_candidate_order_across_pages(recommender, personalization):
    candidates = ["i30", "unknown", *OTHER_IDS[:30], "i30", "i7", "also unknown", "i8"]
    history = History.from_item_ids(ITEMS[3:7], NOW)
    query = Query(
        history, k=8, candidates=candidates, personalization=personalization, explain=True
    )
    item_ids, has_more = [], True
    while has_more:
        (page,) = recommender.rank([query._replace(served=hash_item_ids(item_ids))])
        item_ids, has_more = item_ids + page.item_ids, page.has_more
        sums = [sum(explanation.signals.values()) for explanation in page.explanations]
        assert sums == pytest.approx(page.scores, abs=2e-3)
    candidate_order = list(dict.fromkeys(candidates))
    assert sorted(item_ids) == sorted(candidate_order)
    if personalization == 0:
        assert item_ids == candidate_order
    elif personalization == 1:
        assert (item_ids[0], item_ids[-2:]) == ("i7", ["unknown", "also unknown"])
    else:
        assert item_ids[0] == "i30"
        assert item_ids.index("i7") < candidate_order.index("i7")
