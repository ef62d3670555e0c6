"""What every signal must do, as `signals/interface.py` states it."""

from dataclasses import replace

import numpy as np
import pytest
from cyclic_dataset import ITEMS, NOW, add_transitions, set_popularity

from nextitem.model.bundle.artifacts import ModelArtifacts
from nextitem.model.data.histories import History, hash_item_ids
from nextitem.model.data.items import Item
from nextitem.model.ranking.batch import Candidates
from nextitem.model.ranking.eligibility import RuleSet
from nextitem.model.ranking.features import FEATURE_DTYPE, FEATURE_NAMES, as_matrix
from nextitem.model.ranking.pipeline import RankingPipeline
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender
from nextitem.model.signals.co_purchase import CO_PURCHASE_DTYPE, ORDER_STATISTICS_DTYPE
from nextitem.times import DAY, HOUR

SIGNAL_NAMES = ["embedding", "popularity", "repeat", "covisitation", "content", "co_purchase"]
ITEM_IDS = ITEMS + [f"new{number}" for number in range(200)]
UNAVAILABLE_IDS = set(ITEM_IDS[::7])
HISTORY_IDS = ["i3", "new5", "i4", "i3", "unknown", "i7", "i5", "i3", "i6"]
HISTORY = History.from_item_ids(HISTORY_IDS)._replace(
    times=NOW - DAY * np.arange(9, 0, -1), roles=np.array([0, 1, 2, 3, 0, 2, 1, 1, 2], np.uint8)
)
# Each query, and the available items that it may list.
CASES = [
    (Query(HISTORY, seen="include"), {*ITEM_IDS}),
    (Query(HISTORY, seen="exclude"), {*ITEM_IDS} - {*HISTORY_IDS}),
    (Query(HISTORY, seen="only"), {*HISTORY_IDS}),
    (Query(HISTORY, seen="purchased"), {"i4", "i7", "i6"}),
    (Query(HISTORY, seen="include", exclude=hash_item_ids(ITEMS[:9])), {*ITEM_IDS[9:]}),
    (Query(HISTORY, seen="include", together=["i8", "new9"]), {*ITEM_IDS} - {"i8", "new9"}),
    (Query(HISTORY._replace(roles=np.ones(9, np.uint8)), seen="include"), {*ITEM_IDS}),
    (Query(similar_to="i9"), {*ITEM_IDS} - {"i9"}),
    (Query(), {*ITEM_IDS}),
]
QUERIES = [query for query, _ in CASES]


@pytest.fixture(scope="module")
def artifacts(bundle):
    artifacts = ModelArtifacts.load(bundle)
    neighbors = np.full((40, 12), 0.1).astype(CO_PURCHASE_DTYPE)
    neighbors["item"] = (np.arange(40)[:, None] + np.arange(1, 13)) % 40
    statistics = np.array([(50, 0.01)] * 40, ORDER_STATISTICS_DTYPE)
    counts = replace(
        artifacts.counts,
        co_purchase=neighbors,
        order_statistics=statistics,
        purchase_counts=np.arange(40, dtype=np.float32),
        repeat_rates=np.ones(40, np.float32),
    )
    return replace(artifacts, counts=counts)


@pytest.fixture(scope="module")
def recommender(artifacts):
    recommender = Recommender(artifacts)
    recommender.update_catalogue(
        Item(
            item_id, f"type{number % 9}", [], item_id not in UNAVAILABLE_IDS, {"price": number + 1}
        )
        for number, item_id in enumerate(ITEM_IDS)
    )
    set_popularity(recommender, [(ITEM_IDS[n**2 % 240], NOW - n * HOUR // 9) for n in range(3000)])
    add_transitions(recommender, [("i6", "new1"), ("i6", "i3"), ("new2", "i6")])
    return recommender


@pytest.fixture(params=SIGNAL_NAMES)
def signal(request, recommender):
    return getattr(recommender.snapshot, request.param)


@pytest.fixture(scope="module")
def prepare_inputs(artifacts, recommender):
    pipeline, rule_set = RankingPipeline(artifacts, {}, "full"), RuleSet.from_query(Query())
    return lambda queries: pipeline.prepare_inputs(recommender.snapshot, rule_set, queries)


def compute_feature_matrix(signal, inputs, items):
    """Return [queries, items, features]."""
    query_count = len(inputs.task_indices)
    candidates = Candidates(np.arange(query_count + 1) * len(items), np.tile(items, query_count))
    features = np.zeros(len(candidates.items), FEATURE_DTYPE)
    signal.add_features(inputs, candidates, features)
    return as_matrix(features).reshape(query_count, len(items), -1)


def test_each_feature_belongs_to_exactly_one_signal(recommender):
    signals = [getattr(recommender.snapshot, name) for name in SIGNAL_NAMES]
    assert sorted(name for signal in signals for name in signal.feature_names) == sorted(
        FEATURE_NAMES
    )
    assert len({signal.source_name for signal in signals}) == len(signals)


def test_retrieve_candidates_returns_distinct_allowed_items(signal, recommender, prepare_inputs):
    candidates = signal.retrieve_candidates(prepare_inputs(QUERIES), 1)
    assert (candidates >= 0).any()
    for items, (_, allowed_ids) in zip(candidates, CASES, strict=True):
        item_ids = recommender.get_item_ids(items[items >= 0])
        assert len(item_ids) == len({*item_ids})
        assert {*item_ids} <= allowed_ids - UNAVAILABLE_IDS


def test_retrieve_candidates_ignores_the_other_queries(signal, prepare_inputs):
    for query, items in zip(
        QUERIES, signal.retrieve_candidates(prepare_inputs(QUERIES), 2), strict=True
    ):
        alone = signal.retrieve_candidates(prepare_inputs([query]), 2)
        assert {*items} - {-1} == (set() if alone is None else {*alone[0]} - {-1})


def test_add_features_writes_exactly_its_own_features(signal, prepare_inputs):
    matrix = compute_feature_matrix(signal, prepare_inputs(QUERIES), np.arange(240))
    assert np.isfinite(matrix).all()
    assert {*np.array(FEATURE_NAMES)[matrix.any(axis=(0, 1))]} == {*signal.feature_names}


def test_add_features_ignores_the_other_queries_and_candidates(signal, prepare_inputs):
    expected = compute_feature_matrix(signal, prepare_inputs(QUERIES), np.arange(240))
    items = np.random.default_rng(0).permutation(240)[:60]
    for row, query in enumerate(QUERIES):
        (actual,) = compute_feature_matrix(signal, prepare_inputs([query]), items)
        np.testing.assert_allclose(actual, expected[row, items], atol=1e-4)


def test_both_methods_leave_the_workspace_zeroed(signal, prepare_inputs):
    inputs = prepare_inputs(QUERIES)
    signal.retrieve_candidates(inputs, 1)
    compute_feature_matrix(signal, inputs, np.arange(0, 240, 3))
    assert not any(array.any() for array in inputs.workspace)
