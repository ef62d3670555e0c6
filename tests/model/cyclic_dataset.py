"""Shared by the ranking tests: a cycle of 40 items, and helpers that update and query a model."""

import numpy as np

from nextitem.model.aggregation.covisitation import COVISITATION_WINDOW, Transitions
from nextitem.model.aggregation.decayed_counts import compute_decayed_counts
from nextitem.model.data.histories import History, hash_item_ids
from nextitem.model.ranking.features import FEATURE_NAMES
from nextitem.model.ranking.query import Query
from nextitem.model.ranking.scorer import HIDDEN_UNIT_COUNT, TASKS, Scorer
from nextitem.times import SECOND

ITEMS = [f"i{number}" for number in range(40)]
NOW = 1_700_000_000 * SECOND


def set_popularity(recommender, events):
    """Replace the counts of the items in `events`: (item id, time) pairs of distinct users."""
    item_ids, items = np.unique([item_id for item_id, _ in events], return_inverse=True)
    times = np.array([time for _, time in events])
    decayed_counts = compute_decayed_counts(items, times, len(item_ids))
    recommender.update_popularity(item_ids.tolist(), decayed_counts)


def add_transitions(recommender, pairs, time=NOW, sign=1):
    """Count (earlier item id, later item id) pairs."""
    previous_keys = np.zeros((len(pairs), COVISITATION_WINDOW), np.uint64)
    previous_keys[:, 0] = hash_item_ids(earlier for earlier, _ in pairs)
    keys, signs = hash_item_ids(later for _, later in pairs), np.full(len(pairs), sign, np.int8)
    transitions = Transitions(keys, np.full(len(pairs), time), previous_keys, signs)
    recommender.update_covisitation(transitions)


def rank_history(recommender, item_ids=(), **options):
    return recommender.rank([Query(History.from_item_ids(item_ids, NOW), **options)])[0]


def compute_features(recommender, query):
    """Return each candidate's features by item id."""
    scored = recommender.retrieve([query]).scored
    item_ids = recommender.get_item_ids(scored.candidates.items)
    return dict(zip(item_ids, scored.features, strict=True))


def create_random_scorers(seed=0):
    """They use every feature and hidden unit, which a small training run does not."""
    rng, feature_count = np.random.default_rng(seed), len(FEATURE_NAMES)
    shapes = feature_count, feature_count, (feature_count, HIDDEN_UNIT_COUNT)
    shapes += HIDDEN_UNIT_COUNT, HIDDEN_UNIT_COUNT
    weights = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]
    bounds = np.full(feature_count, -8, np.float32), np.full(feature_count, 8, np.float32)
    return dict.fromkeys(TASKS, Scorer(*bounds, *weights))
