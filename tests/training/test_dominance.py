"""The penalty that keeps one bestseller out of most `seen=exclude` lists."""

import numpy as np
import pytest

from nextitem.model.ranking.features import FEATURE_NAMES
from nextitem.model.ranking.scorer import Scorer
from nextitem.training.scorer.examples import RankingExample
from nextitem.training.scorer.trainer import _limit_dominance

NETWORK, TOP_POPULARITY = FEATURE_NAMES.index("network"), FEATURE_NAMES.index("top_popularity")


@pytest.mark.parametrize(
    ("weight", "target_share", "expected_penalty"),
    [(1.75, 0, 1.5), (0.75, 0, 0.5), (1.5, 0.8, 0), (-1, 0, 0)],
)
def test_a_dominant_bestseller_gets_the_smallest_sufficient_penalty_that_costs_little(
    weight, target_share, expected_penalty
):
    rng, examples = np.random.default_rng(0), []
    for _ in range(300):
        features = np.zeros((60, len(FEATURE_NAMES)), np.float16)
        features[:, NETWORK], features[0, TOP_POPULARITY] = rng.normal(size=60), 1
        target = 0 if rng.random() < target_share else 1 + features[1:, NETWORK].argmax()
        examples.append(RankingExample(features, np.arange(60) == target, np.ones(60, bool), 1000))
    scorer = _limit_dominance(
        Scorer.from_weights({"network": 1, "top_popularity": weight}), examples
    )
    assert scorer.linear_weights[TOP_POPULARITY] == weight - expected_penalty
