import numpy as np
import pytest
from cyclic_dataset import (
    ITEMS,
    NOW,
    add_transitions,
    create_random_scorers,
    rank_history,
    set_popularity,
)

from nextitem.model.data.items import Item
from nextitem.model.item_index.filters import parse_filter_expression
from nextitem.model.ranking.features import SIGNAL_NAMES
from nextitem.model.ranking.query import Boost, Pin
from nextitem.model.ranking.scorer import Scorer
from nextitem.model.recommender import Recommender


@pytest.mark.parametrize("seen", ["exclude", "include"])
def test_signals_add_up_and_a_causes_weight_is_the_score_lost_without_it(bundle, seen):
    recommender = Recommender(bundle).create_variant("full", create_random_scorers())
    recommender.update_catalogue(Item(item_id, f"type{n % 3}") for n, item_id in enumerate(ITEMS))
    history = ["i20", "i3", "i4", "i3", "i5"]
    ranking = rank_history(recommender, history, explain=True, seen=seen, k=40)
    assert any(explanation.because for explanation in ranking.explanations)
    for item_id, score, explanation in zip(
        ranking.item_ids, ranking.scores, ranking.explanations, strict=True
    ):
        assert tuple(explanation.signals) == SIGNAL_NAMES
        assert sum(explanation.signals.values()) == pytest.approx(score, abs=2e-3)
        for cause, weight in explanation.because:
            remaining = [other_id for other_id in history if other_id != cause]
            (score_without,) = rank_history(
                recommender, remaining, candidates=[item_id], seen=seen
            ).scores
            assert 0 < weight == pytest.approx(score - score_without, abs=1e-3)


def test_a_signal_with_no_evidence_contributes_zero(bundle):
    for explanation in rank_history(Recommender(bundle), ITEMS[3:7], explain=True).explanations:
        assert (explanation.signals["repeat"], explanation.signals["content"]) == (0, 0)


def test_an_explanation_names_a_pin_and_a_boost(bundle):
    recommender = Recommender(bundle)
    recommender.update_catalogue(
        Item(item_id, attributes={"n": n}) for n, item_id in enumerate(ITEMS)
    )
    rules = {"pins": (Pin("i30", 2),), "boosts": (Boost((parse_filter_expression("n=7"),), 2),)}
    ranking = rank_history(recommender, ITEMS[3:7], explain=True, **rules)
    unboosted_score = rank_history(recommender, ITEMS[3:7]).scores[0]
    assert ranking.item_ids[:2] == ["i7", "i30"]
    assert [explanation.placement for explanation in ranking.explanations[:3]] == [
        None,
        "pin",
        None,
    ]
    assert ranking.explanations[1].reason == "pin"
    assert ranking.explanations[0].signals["boost"] == pytest.approx(np.log(2), abs=1e-4)
    assert ranking.scores[0] - unboosted_score == pytest.approx(np.log(2), abs=1e-3)


def test_the_reason_is_the_signal_that_lifts_an_item_above_the_other_candidates(bundle):
    """Popularity is the largest part of every score, but it sets only the bestseller apart."""
    weights = {"users": 3, "text_last": 4, "next_count": 1, "repeat": 4}
    recommender = Recommender(bundle).create_variant("full", {"next": Scorer.from_weights(weights)})
    other_ids = [f"p{number}" for number in range(1000)]
    recommender.update_catalogue(Item(item_id, item_id) for item_id in ITEMS + other_ids)
    recommender.update_catalogue([Item("p1", "red lantern"), Item("p2", "red lantern")])
    counts = dict.fromkeys(other_ids, 60) | {"p0": 200, "p1": 50, "p2": 50, "p3": 50}
    set_popularity(recommender, [(i, NOW) for i, count in counts.items() for _ in range(count)])
    add_transitions(recommender, [("p1", "p3")] * 30)
    ranking = rank_history(recommender, ["p9", "p1"], seen="include", explain=True, k=5)
    explanations = dict(zip(ranking.item_ids, ranking.explanations, strict=True))
    reasons = [explanations[item_id].reason for item_id in ("p0", "p2", "p3", "p9")]
    assert reasons == ["trend", "content", "follow", "repeat"]
    assert all(max(e.signals, key=e.signals.get) == "trend" for e in ranking.explanations)


def test_an_unrelated_history_item_is_no_cause(bundle):
    """Removing `palette` changes every score, through the history's mean price."""
    scorer = Scorer.from_weights({"price_gap": 1, "text_mean": 1})
    recommender = Recommender(bundle).create_variant("full", {"next": scorer})
    prices = {"coffee cup": 30, "palette": 1, "coffee machine": 300}
    recommender.update_catalogue(Item(i, i, attributes={"price": p}) for i, p in prices.items())
    options = {"candidates": ["coffee machine"], "explain": True}
    ranking = rank_history(recommender, ["coffee cup", "palette"], **options)
    assert ranking.scores[0] > rank_history(recommender, ["coffee cup"], **options).scores[0] + 1
    assert ranking.explanations[0].because == []
