"""The BERT4Rec paper's sampled protocol, which ranks the target among 100 negatives."""

from collections.abc import Sequence

import numpy as np

from nextitem.model.arrays import Indices
from nextitem.training.dataset import EventLog
from nextitem.training.evaluation.cases import EvaluationCase

NEGATIVE_COUNT = 100


class NegativeSampler:
    """Samples items that are not in the user's events, by popularity, without replacement."""

    def __init__(self, log: EventLog) -> None:
        self._log, self._rng = log, np.random.default_rng(0)
        self._event_counts = np.bincount(log.items, minlength=len(log.item_ids))

    def sample_candidates(self, cases: Sequence[EvaluationCase]) -> Indices:
        """[cases, 1 + NEGATIVE_COUNT]: the target, then the negatives, padded with -1."""
        log, candidates = self._log, np.full((len(cases), 1 + NEGATIVE_COUNT), -1)
        for row, case in zip(candidates, cases, strict=True):
            user = log.users[case.event]
            seen = set(log.items[log.offsets[user] : log.offsets[user + 1]].tolist())
            draws = log.items[self._rng.integers(len(log.items), size=400)]
            negatives = _select_negatives(draws, seen)
            if len(negatives) < NEGATIVE_COUNT:
                # Ordering by exponential keys continues the same distribution, and terminates.
                counts = self._event_counts
                keys = self._rng.exponential(size=len(counts)) / (counts + 1e-12)
                negatives = _select_negatives(np.append(negatives, keys.argsort()), seen)
            row[: 1 + len(negatives)] = case.target_items[0], *negatives
        return candidates


def _select_negatives(draws: np.ndarray, seen: set[int]) -> list[int]:
    distinct = dict.fromkeys(draws.astype(int).tolist())
    return [item for item in distinct if item not in seen][:NEGATIVE_COUNT]
