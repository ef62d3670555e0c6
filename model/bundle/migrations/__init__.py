"""Converts bundles of formats 1 and 2 in memory, as they are opened. Their files never change.

Format 1 has only a network, so it serves with default scorers. Neither format can be fine-tuned,
because `encoder.npz` has other parameter names; the next training starts from scratch.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextitem.model.bert4rec.embeddings import get_vocabulary_dtype

# Each maps a stored name to today's.
_STATISTIC_NAMES = {"bias": "bias", "popularity": "popularity", "users": "user_counts"}
_COUNT_NAMES = {
    "followers": "covisitation",
    "companions": "co_purchase",
    "orders": "order_statistics",
    "repeat_rates": "repeat_rates",
}
_FEATURE_NAMES = {
    "own": "repeat",
    "own_count": "repeat_count",
    "own_slow": "repeat_slow",
    "own_fast": "repeat_fast",
    "own_recency": "repeat_recency",
    "own_since": "repeat_since",
    "own_day": "repeat_day",
    "own_week": "repeat_week",
    "own_month": "repeat_month",
    "own_overdue": "repeat_overdue",
    "own_hour": "repeat_hour",
    "own_carted": "repeat_carted",
    "own_bought": "repeat_purchased",
    "last_bought": "last_purchased",
    "near_last": "last_item_cosine",
    "words_last": "text_last",
    "words_best": "text_max",
    "words_recent": "text_recent",
    "words_usual": "text_mean",
    "usual_popularity": "mean_popularity",
    "usual_age": "mean_age",
    "visit_length": "session_length",
    "idle": "idle_time",
}


def convert_arrays(directory: Path, bundle_format: int) -> dict[str, NDArray[Any]]:
    """Return the arrays that a bundle of the current format would have, without derived ones."""
    embeddings = np.asarray(np.load(directory / "embeddings.npy", "c"))
    statistics = np.load(directory / "facts.npy")
    arrays = {"embeddings": embeddings}
    arrays |= {name: statistics[old_name].copy() for old_name, name in _STATISTIC_NAMES.items()}
    if bundle_format == 2:
        with np.load(directory / "counts.npz") as counts:
            arrays |= {name: counts[old_name] for old_name, name in _COUNT_NAMES.items()}
    if (path := directory / "words.npy").exists():
        arrays["vocabulary"] = np.load(path).view(get_vocabulary_dtype(embeddings.shape[1]))
    return arrays


def convert_scorers(directory: Path, bundle_format: int) -> dict[str, Any]:
    """Return the content of the current format's `scorers.json`."""
    if bundle_format == 1:
        return {}
    scorers: dict[str, Any] = json.loads((directory / "scorers.json").read_bytes())
    for scorer in scorers.values():
        features = scorer["features"].items()
        scorer["features"] = {_FEATURE_NAMES.get(name, name): row for name, row in features}
    return scorers
