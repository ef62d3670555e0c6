"""`together`, on a shop whose bags are ordered with straps."""

from dataclasses import replace

import numpy as np
import pytest
from cyclic_dataset import ITEMS, NOW, rank_history, set_popularity

from nextitem.model.bundle.artifacts import ModelArtifacts
from nextitem.model.data.items import Item
from nextitem.model.ranking.query import Query
from nextitem.model.ranking.scorer import Scorer
from nextitem.model.recommender import Recommender
from nextitem.model.signals.co_purchase import CO_PURCHASE_DTYPE, ORDER_STATISTICS_DTYPE

BAGS, STRAPS, BESTSELLER = ITEMS[:4], ITEMS[10:14], "i30"


@pytest.fixture(scope="module")
def recommender(bundle):
    artifacts = ModelArtifacts.load(bundle)
    get_row = artifacts.embeddings.item_ids.index
    neighbors = np.full((40, 4), -1).astype(CO_PURCHASE_DTYPE)
    for bag in BAGS:
        neighbors[get_row(bag)] = [(get_row(strap), 0.25, 0.25) for strap in STRAPS]
    statistics = np.array([(100, 0.01)] * 40, ORDER_STATISTICS_DTYPE)
    counts = replace(artifacts.counts, co_purchase=neighbors, order_statistics=statistics)
    weights = {"order_share": 8, "popularity": 1, "repeat": 9, "network": 0.1, "after_share": 0.1}
    scorers = {"together": Scorer.from_weights(weights)}
    recommender = Recommender(replace(artifacts, counts=counts, scorers=scorers))
    recommender.update_catalogue(Item(i, f"jumbo bag {i}" if i in BAGS else i) for i in ITEMS)
    set_popularity(recommender, [(BESTSELLER, NOW)] * 200)
    return recommender


def test_a_history_reorders_the_baskets_list_but_does_not_replace_it(recommender):
    history = [*ITEMS[20:28] * 5, STRAPS[2]]
    ranking = rank_history(recommender, history, together=BAGS[:2], seen="include", explain=True)
    assert (ranking.item_ids[0], {*ranking.item_ids[:4]}) == (STRAPS[2], {*STRAPS})
    sums = [sum(explanation.signals.values()) for explanation in ranking.explanations]
    assert sums == pytest.approx(ranking.scores, abs=2e-3)


def test_a_history_raises_an_item_more_if_it_shares_orders_with_the_basket(recommender):
    item_ids = [STRAPS[0], BESTSELLER]
    options = {"together": BAGS[:2], "seen": "include", "candidates": item_ids}
    before, after = (
        dict(zip(ranking.item_ids, ranking.scores, strict=True))
        for ranking in (rank_history(recommender, ids, **options) for ids in ([], item_ids))
    )
    effects = [after[item_id] - before[item_id] for item_id in item_ids]
    assert effects == pytest.approx([1.5, 1], abs=0.01)


def test_a_batch_of_baskets_gives_the_same_items_as_each_alone(recommender):
    queries = [Query(together=basket) for basket in (BAGS[:1], (), ITEMS[:12], ["x", BAGS[3]])]
    expected = [recommender.rank([query])[0].item_ids for query in queries]
    assert [ranking.item_ids for ranking in recommender.rank(queries)] == expected


def test_a_new_item_goes_with_what_its_content_neighbors_go_with(recommender):
    recommender.update_catalogue([Item("new", "jumbo bag owls")])
    ranking = rank_history(recommender, together=["new"], k=5)
    assert ({*ranking.item_ids[:4]}, ranking.item_ids[4]) == ({*STRAPS}, BESTSELLER)
