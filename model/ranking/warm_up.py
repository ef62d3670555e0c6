"""Loads every kernel, or compiles it on a first start, so that no request waits for one."""

import numpy as np

from nextitem.model.aggregation.covisitation import COVISITATION_WINDOW, Transitions
from nextitem.model.aggregation.decayed_counts import compute_decayed_counts
from nextitem.model.bert4rec.embeddings import ItemEmbeddings
from nextitem.model.bundle.artifacts import ItemCounts, ModelArtifacts
from nextitem.model.data.histories import History
from nextitem.model.data.items import Item
from nextitem.model.item_index.index import ItemIndex
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender
from nextitem.model.signals.co_purchase import CO_PURCHASE_DTYPE, ORDER_STATISTICS_DTYPE


def warm_up(recommender: Recommender) -> None:
    """`recommender` may have no catalogue or orders yet, so a three-item model covers those."""
    items = [Item(item_id, "an item", ["items"]) for item_id in "abc"]
    small = Recommender(_create_small_model(), item_index=ItemIndex.from_items(items[:2]))
    small.update_catalogue(items[2:])
    small.update_popularity(["a"], compute_decayed_counts(np.zeros(1, int), np.zeros(1, int), 1))
    keys = np.zeros((1, COVISITATION_WINDOW), np.uint64)
    small.update_covisitation(Transitions(keys[:, 0], np.zeros(1, int), keys, np.ones(1, np.int8)))
    small.set_item_index(small.item_index)
    queries = [
        Query(together=["a"], diversity=0.5, explore=0.5),
        Query(distinct="category", categories=["items"]),
        Query(distinct="category", seen="only"),
        Query(candidates=["a"]),
    ]
    small.rank(queries)
    small.rank_pages([queries])

    item_ids = recommender.get_item_ids(np.arange(min(2, recommender.item_count)))
    history, item_id = History.from_item_ids(item_ids), next(iter(item_ids), "")
    recommender.rank(
        [Query(history, explain=True), Query(history, seen="only"), Query(similar_to=item_id)]
    )


def _create_small_model() -> ModelArtifacts:
    vectors, ones = np.eye(2, dtype=np.float32), np.ones(2, np.float32)
    counts = ItemCounts(
        co_purchase=np.ones((2, 1), CO_PURCHASE_DTYPE),
        order_statistics=np.ones(2, ORDER_STATISTICS_DTYPE),
    )
    return ModelArtifacts(
        embeddings=ItemEmbeddings(["a", "b"], vectors, ones, ones, ones), counts=counts
    )
