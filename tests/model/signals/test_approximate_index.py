"""The clustered index of a large model, against the exhaustive search."""

import numpy as np
import pytest
from cyclic_dataset import NOW, set_popularity

from nextitem.model.bert4rec.embeddings import ItemEmbeddings
from nextitem.model.bundle.artifacts import ModelArtifacts
from nextitem.model.data.histories import History, hash_item_ids
from nextitem.model.data.items import Item
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender
from nextitem.model.signals import embedding
from nextitem.model.signals.approximate_index import ApproximateIndex

ITEM_COUNT = 60_000
ITEM_IDS = [f"p{number}" for number in range(ITEM_COUNT)]


class MeanEncoder:
    """A user's embedding is a multiple of the mean of their items' embeddings."""

    def __init__(self, vectors):
        self.vectors = vectors

    def encode(self, offsets, items, times, roles):
        sums = np.vstack([np.zeros_like(self.vectors[0]), self.vectors[items].cumsum(axis=0)])
        lengths = np.maximum(np.diff(offsets), 1)[:, None]
        return (np.diff(sums[offsets], axis=0) / lengths / 3).astype(np.float32)


@pytest.fixture(scope="module")
def recommenders():
    """An approximate and an exact recommender, for noisy embeddings around 300 topics."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(300, 30))[np.arange(ITEM_COUNT) % 300]
    vectors = (vectors + rng.normal(0, 0.7, vectors.shape)).astype(np.float32)
    user_counts = rng.zipf(2, ITEM_COUNT).clip(max=1000).astype(np.float32)
    popularity, bias = np.log(user_counts / user_counts.sum()), np.zeros(ITEM_COUNT, np.float32)
    embeddings = ItemEmbeddings(ITEM_IDS, vectors, bias, popularity, user_counts)
    artifacts = ModelArtifacts(
        embeddings=embeddings, encoder=MeanEncoder(vectors), max_sequence_length=9
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedding, "APPROXIMATE_SEARCH_MIN_ITEMS", 1000)
        approximate = Recommender(artifacts)
        approximate.update_catalogue(
            Item(item_id, None, ["rare" if n % 101 == 0 else f"half{n % 2}"], n % 7 > 0)
            for n, item_id in enumerate(ITEM_IDS)
        )
        exact = Recommender(artifacts, previous=approximate, exact=True)
    assert isinstance(approximate.snapshot.embedding.search_index, ApproximateIndex)
    return approximate, exact


def create_queries(**options):
    histories = [
        History.from_item_ids(ITEM_IDS[n::1000][:3] + ITEM_IDS[n::300][:3]) for n in range(60)
    ]
    return [Query(history, **options) for history in histories]


def compute_recall(recommenders, queries):
    recalls = []
    for actual, expected in zip(*(model.rank(queries) for model in recommenders), strict=True):
        assert (len(actual.item_ids), actual.has_more) == (
            len(expected.item_ids),
            expected.has_more,
        )
        recalls.append(len({*actual.item_ids} & {*expected.item_ids}) / len(expected.item_ids))
    return np.mean(recalls)


@pytest.mark.parametrize("categories", [[], ["half0"], ["rare"]])
def test_search_finds_the_exact_top_items(recommenders, categories):
    queries = [*create_queries(), *(Query(similar_to=item_id) for item_id in ITEM_IDS[:20])]
    queries = [query._replace(categories=categories) for query in [*queries, Query(k=500)]]
    assert compute_recall(recommenders, queries) >= 0.99


def test_search_finds_a_users_own_items(recommenders):
    assert compute_recall(recommenders, create_queries(seen="only")) == 1


def test_a_list_is_full_when_the_nearest_items_are_all_excluded(recommenders):
    (approximate, exact), query = recommenders, create_queries()[0]
    nearest_keys = hash_item_ids(exact.rank([query._replace(k=1500)])[0].item_ids)
    assert len(approximate.rank([query._replace(exclude=nearest_keys)])[0].item_ids) == 10


def test_items_that_became_popular_after_training_are_found(recommenders):
    for recommender in recommenders:
        set_popularity(recommender, [(item_id, NOW) for item_id in ITEM_IDS[-3:] * 3000])
    assert compute_recall(recommenders, create_queries()) >= 0.99
