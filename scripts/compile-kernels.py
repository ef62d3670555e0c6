"""Has Numba compile the ranker into its cache, so that the first start need not wait for it."""

from pathlib import Path

from nextitem.model.bundle.bundle import Bundle
from nextitem.model.ranking.warm_up import warm_up
from nextitem.model.recommender import Recommender

for bundle in (None, *map(Bundle.open, Path("tests/model").glob("format-*"))):
    warm_up(Recommender(bundle))
