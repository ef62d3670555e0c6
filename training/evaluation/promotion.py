"""The promotion gate: when to train a candidate, and whether it replaces the current model.

A comparison is unbiased if the current model was not trained on the test events either.
"""

from contextlib import suppress

import numpy as np

from nextitem.errors import UserError
from nextitem.model.bert4rec.config import Bert4RecConfig
from nextitem.model.bundle.activations import ActivationState
from nextitem.model.bundle.manifest import BUNDLE_FORMAT, Manifest, PromotionDecision
from nextitem.training.dataset import EventLog
from nextitem.training.evaluation.cases import build_cases
from nextitem.training.evaluation.report import EvaluationResults
from nextitem.training.evaluation.split import Split
from nextitem.training.evaluation.verdict import PairedComparison

_MIN_NEW_EVENTS = 50
_MIN_NEW_SHARE = 0.005
_MIN_CASES = 10
_MAX_GENERATIONS = 30
_MAX_GROWTH = 1.25  # of the event count, above which the network is trained from scratch
_SIMILAR_SIZE_RATIO = 1.1  # of two event counts that count as the same data


def compute_retraining_threshold(event_count: int) -> int:
    """The number of new events that justifies retraining a model of `event_count` events."""
    return max(_MIN_NEW_EVENTS, int(_MIN_NEW_SHARE * event_count))


def has_enough_new_events(log: EventLog, newest: Manifest) -> bool:
    """`newest` need not be current, so events that were rejected or rolled back are not retried."""
    later_count = int(np.count_nonzero(log.times > newest.data.until))
    new_count = max(later_count, abs(len(log.times) - newest.data.events))
    return new_count >= compute_retraining_threshold(newest.data.events)


def split_after(log: EventLog, current: Manifest) -> Split | None:
    """A split whose test events are all newer than `current`, or None if there are too few."""
    with suppress(UserError):
        split = Split.by_time(log, after=current.data.until)
        if len(build_cases(split.test, "next", 10 * _MIN_CASES)) >= _MIN_CASES:
            return split
    return None


def can_fine_tune(log: EventLog, parent: Manifest, config: Bert4RecConfig) -> bool:
    """Whether fine-tuning `parent` on the newest events can replace a full training."""
    backfilled_count = np.count_nonzero(log.times <= parent.data.until) - parent.data.events
    return bool(
        parent.shape == config
        and parent.format == BUNDLE_FORMAT
        and parent.timed
        and parent.generation < _MAX_GENERATIONS
        and 1 / _MAX_GROWTH < len(log.times) / max(parent.founding_events, 1) < _MAX_GROWTH
        and backfilled_count < compute_retraining_threshold(parent.data.events)
    )


def decide_for_retraining(
    results: EvaluationResults | None,
    event_count: int,
    current: Manifest,
    state: ActivationState,
    *,
    is_unbiased: bool,
) -> PromotionDecision:
    """For a candidate that `train --watch` trained on `event_count` events from the store."""
    has_grown = event_count >= _MAX_GROWTH * current.data.events
    rolled_back_count, objection = state.get_rolled_back_event_count(), None
    if 2 * event_count < current.data.events:
        objection = "It has far fewer events"
    elif rolled_back_count and event_count < _SIMILAR_SIZE_RATIO * rolled_back_count:
        objection = "Its events are mostly those of a model that was rolled back"
    return _compare_models(results, is_unbiased, has_grown, objection)


def decide_for_external_log(
    results: EvaluationResults | None, event_count: int, current: Manifest, *, is_unbiased: bool
) -> PromotionDecision:
    """For a candidate that was trained on files, which may be a sample or another shop's events.

    Such a candidate would win on its own test set, so a much smaller one is rejected by its size.
    """
    if 2 * event_count < current.data.events:
        reason = (
            f"It has {event_count:,} events, under half of the current model's "
            f"{current.data.events:,}."
        )
        return PromotionDecision(promoted=False, reason=reason)
    is_large_enough = _SIMILAR_SIZE_RATIO * event_count >= current.data.events
    return _compare_models(results, is_unbiased, is_large_enough, None)


def _compare_models(
    results: EvaluationResults | None,
    is_unbiased: bool,
    is_large_enough: bool,
    objection: str | None,
) -> PromotionDecision:
    """Promote unless worse by a standard error; with an `objection`, only if better by two.

    A biased comparison favors the current model, so a candidate that `is_large_enough` is then
    compared with most-popular instead.
    """
    if results is None:
        reason = "No events could be held out, so the event count decided."
        return PromotionDecision(promoted=is_large_enough, reason=reason)
    baseline = "most-popular" if is_large_enough and not is_unbiased else "current"
    comparison = PairedComparison.from_ranks(
        results.ranks["served"], results.ranks[baseline], results.users
    )
    if objection:
        promoted = comparison.difference > 2 * comparison.standard_error
        outcome = f"{objection}, and it is {'' if promoted else 'not '}clearly better"
    else:
        promoted = comparison.difference >= -comparison.standard_error
        outcome = "Not worse" if promoted else "Worse"
    events = "recent events that neither trained on" if is_unbiased else "held-out events"
    return PromotionDecision(
        promoted=promoted,
        reason=f"{outcome} than {'the current model' if baseline == 'current' else baseline} on "
        f"{comparison.case_count:,} {events}: NDCG@10 {comparison.candidate_ndcg:.4f} against "
        f"{comparison.baseline_ndcg:.4f}, standard error {comparison.standard_error:.4f}.",
    )
