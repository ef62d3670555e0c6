"""The compiled features, against plain reference computations."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from cyclic_dataset import (
    ITEMS,
    NOW,
    add_transitions,
    compute_features,
    rank_history,
    set_popularity,
)

from nextitem.model.bundle.artifacts import ModelArtifacts
from nextitem.model.data.histories import History
from nextitem.model.data.items import Item
from nextitem.model.data.tokens import tokenize_item
from nextitem.model.ranking.features import POPULARITY_FEATURES
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender
from nextitem.model.signals.covisitation import LIVE_ROW_COUNT
from nextitem.times import DAY, HOUR, SECOND


@pytest.mark.parametrize("event_count", [1, 30, 1200])
def test_repeat_features_equal_a_plain_count(bundle, event_count):
    rng = np.random.default_rng(event_count)
    item_ids = rng.choice(ITEMS[:12], event_count).tolist()
    roles, times = rng.integers(4, size=event_count, dtype="u1"), NOW - np.arange(event_count) * DAY
    history = History.from_item_ids(item_ids)._replace(times=times[::-1], roles=roles)
    newest_first = item_ids[::-1][:1000]
    repeat_share = 1 - len({*newest_first}) / len(newest_first)
    query = Query(history, seen="include")
    for item_id, features in compute_features(Recommender(bundle), query).items():
        lags = [lag for lag, other_id in enumerate(newest_first) if other_id == item_id]
        assert features["repeat"] == bool(lags)
        assert features["repeat_share"] == pytest.approx(repeat_share)
        if lags:
            decayed_count = sum(0.98**lag for lag in lags)
            assert features["repeat_count"] == pytest.approx(math.log(len(lags)))
            assert features["repeat_slow"] ** 2 == pytest.approx(decayed_count, rel=1e-3)
            assert features["repeat_since"] == pytest.approx(math.log1p(24 * lags[0]))
            assert features["repeat_purchased"] == (roles[-1 - lags[0]] == 2)
            item_roles = [*roles[::-1][lags], 2]
            assert math.expm1(features["repeat_cart_count"]) == pytest.approx(
                item_roles.count(1), 1e-4
            )
            assert math.expm1(features["repeat_open_count"]) == pytest.approx(
                item_roles.index(2), 1e-4
            )


def test_popularity_features_equal_smoothed_decayed_shares():
    rng, recommender = np.random.default_rng(0), Recommender(None)
    items = np.append(rng.zipf(1.5, 2000) % 39, 39)
    ages = (rng.exponential(2 * DAY, len(items)) * rng.random(len(items))).astype(int)
    set_popularity(
        recommender, [(ITEMS[item], NOW - age) for item, age in zip(items, ages, strict=True)]
    )
    ages += recommender.snapshot.popularity.totals.watermark - NOW

    user_counts = np.bincount(items)
    shares = [(user_counts + 0.3) / ((user_counts + 0.3) @ (user_counts > 1) + 200)]
    for half_life in 24 * DAY, 4 * DAY, DAY, 3 * HOUR, HOUR / 2:
        counts = np.bincount(items, 0.5 ** (ages / half_life)) * (user_counts > 1)
        total, excess = counts.sum() + 200, np.maximum(counts - 1, 0)
        shares.append((excess + (total - excess.sum()) * shares[-1]) / total)
    expected = np.diff(np.log(shares), axis=0, prepend=0)

    for item_id, features in compute_features(recommender, Query()).items():
        actual = features[list(POPULARITY_FEATURES[:6])].item()
        assert actual == pytest.approx(expected[:, ITEMS.index(item_id)], abs=2e-3)


def test_covisitation_features_add_trained_and_live_counts(bundle):
    recommender, artifacts = Recommender(bundle), ModelArtifacts.load(bundle)
    item_ids = list(artifacts.embeddings.item_ids)
    trained_neighbors = artifacts.counts.covisitation[item_ids.index("i5")][:5]
    expected = Counter({item_ids[entry["item"]]: entry["next"] for entry in trained_neighbors})
    add_transitions(recommender, [("i5", "i6")] * 3 + [("i5", "i30")] * 4)
    add_transitions(recommender, [("i5", "i30")], sign=-1)
    add_transitions(recommender, [("i5", "i31")], time=artifacts.counted_until)  # in the bundle
    expected.update({"i6": 3, "i30": 3})
    assert expected["i6"] > 3
    query = Query(History.from_item_ids(["i5"]))
    for item_id, features in compute_features(recommender, query).items():
        assert math.expm1(features["next_count"]) == pytest.approx(expected[item_id], rel=1e-4)


def test_live_covisitation_keeps_the_most_frequent_neighbors_in_bounded_memory():
    recommender, noise = Recommender(None), [f"n{n}" for n in range(LIVE_ROW_COUNT + 500)]
    set_popularity(recommender, [(item_id, NOW) for item_id in ["a", "b", *noise] * 2])
    add_transitions(recommender, [(item_id, "b") for item_id in noise])
    add_transitions(recommender, [("a", later) for other in noise[:900] for later in (other, "b")])
    recommender.set_item_index(recommender.item_index)  # which copies the live counts
    features = compute_features(recommender, Query(together=["a"]))
    assert math.expm1(features["b"]["next_count"]) == pytest.approx(900, rel=1e-4)
    live_rows = recommender.snapshot.covisitation.counts.live_rows
    assert np.count_nonzero(live_rows >= 0) == LIVE_ROW_COUNT


def test_content_features_equal_tf_idf_cosines(bundle):
    rng, recommender = np.random.default_rng(0), Recommender(bundle)
    vocabulary = ["red", "blue", "mug", "bag", "tea", "large", "small", "set"]
    for _ in range(2):  # the second time, every item changes
        items = [Item(item_id, " ".join(rng.choice(vocabulary, 3))) for item_id in ITEMS]
        recommender.update_catalogue(items[25:])
        rank_history(recommender, ITEMS[:1])
        recommender.update_catalogue(items[:25])
    token_counts = Counter(token for item in items for token in tokenize_item(item))
    idf = {token: math.log(42 / (count + 1)) for token, count in token_counts.items()}
    vectors = [[idf[token] * (token in tokenize_item(item)) for token in idf] for item in items]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    query = Query(History.from_item_ids(ITEMS[:7]))
    for item_id, features in compute_features(recommender, query).items():
        cosines = vectors[:7] @ vectors[ITEMS.index(item_id)]
        actual = features[["text_last", "text_max", "text_mean"]].item()
        assert actual == pytest.approx((cosines[6], cosines[2:].max(), cosines.mean()), abs=1e-4)


@pytest.mark.parametrize(
    ("pause", "is_revealed"), [(SECOND, False), (29 * 60 * SECOND, False), (HOUR, True)]
)
def test_other_users_events_do_not_reveal_a_pause_within_a_session(bundle, pause, is_revealed):
    recommender = Recommender(bundle)
    set_popularity(recommender, [(item_id, NOW + pause) for item_id in ITEMS])
    query = Query(History.from_item_ids(["i3"], NOW), seen="include")
    features = compute_features(recommender, query)["i3"]
    assert (features["idle_time"] > 0, features["repeat_since"] > 0) == (is_revealed, is_revealed)


@pytest.mark.parametrize(
    ("title", "similar_title", "other_title"),
    [
        ("JUMBO BAG owls", "jumbo bag, red", "tea cup"),
        ("Café crème", "CAFE noir", "thé vert"),
        ("红色陶瓷茶杯", "蓝色陶瓷茶杯套装", "帆布购物袋"),
        ("большая сумка", "Сумка пляжная", "чашка"),
        ("लाल किताब", "नीली किताब", "कातिब"),
    ],
)
def test_similar_to_an_untrained_item_follows_its_title(bundle, title, similar_title, other_title):
    recommender = Recommender(bundle)
    recommender.update_catalogue(
        Item(item_id, similar_title if item_id in ITEMS[:3] else other_title) for item_id in ITEMS
    )
    recommender.update_catalogue([Item("new", title)])
    ranking = rank_history(recommender, similar_to="new", k=3)
    assert ({*ranking.item_ids}, ranking.source) == ({*ITEMS[:3]}, "model")


def test_similar_to_ignores_a_close_embedding_with_one_user(bundle):
    artifacts = ModelArtifacts.load(bundle)
    embeddings, item_ids = artifacts.embeddings, list(artifacts.embeddings.item_ids)
    vectors, user_counts = embeddings.vectors.copy(), embeddings.user_counts.copy()
    vectors[item_ids.index("i30")] = vectors[item_ids.index("i9")]
    user_counts[item_ids.index("i30")] = 1
    embeddings = replace(embeddings, vectors=vectors, user_counts=user_counts)
    artifacts = replace(artifacts, indexes={})
    ranking = rank_history(
        Recommender(replace(artifacts, embeddings=embeddings)), similar_to="i9", k=4
    )
    assert {*ranking.item_ids} <= {*ITEMS[4:15]}
