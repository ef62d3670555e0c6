"""Each format-*/ is a released bundle, trained on a cycle of ten items. Never regenerate one."""

from pathlib import Path

import pytest

from nextitem.model.bundle.bundle import Bundle
from nextitem.model.data.histories import History
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender


def load_recommender(format, mode):
    recommender = Recommender(Bundle.open(Path(__file__).parents[1] / f"format-{format}"))
    return recommender.create_variant("plain", {}) if mode == "plain" else recommender


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("mode", ["full", "plain"])
def test_an_old_bundle_predicts_the_next_item_of_the_cycle(format, mode):
    queries = [Query(History.from_item_ids([f"i{n}", f"i{n + 1}"])) for n in range(8)]
    rankings = load_recommender(format, mode).rank(queries)
    assert [ranking.item_ids[0] for ranking in rankings] == [f"i{n + 2}" for n in range(8)]


@pytest.mark.parametrize(
    ("format", "mode", "expected"),
    [
        (1, "plain", [4.1894, -1.4766, -2.3119]),
        (2, "plain", [3.3823, -1.1164, -2.8692]),
        (2, "full", [11.3852, 4.9067, 1.5381]),
    ],
)
def test_an_old_bundle_gives_its_released_scores(format, mode, expected):
    query = Query(History.from_item_ids(["i0", "i1"]), k=3)
    (ranking,) = load_recommender(format, mode).rank([query])
    assert ranking.scores == pytest.approx(expected, abs=2e-3)
