"""The events, the step count and the learning rate scales of a full or a fine-tuning run."""

from typing import NamedTuple

import numpy as np

from nextitem.model.arrays import Mask
from nextitem.training.bert4rec.masking import EventSpans
from nextitem.training.bert4rec.optimizers import LearningRateScales
from nextitem.training.dataset import EndOffsets, EventLog, concatenate_ranges
from nextitem.training.hyperparameters import Hyperparameters

_MIN_FINE_TUNING_STEPS = 100
_MAX_FINE_TUNING_SHARE = 0.15  # of a full run's steps
_MIN_LEARNING_RATE_SCALE = 0.05
_MIN_REHEARSAL_EVENTS = 20_000


class TrainingSchedule(NamedTuple):
    spans: EventSpans
    steps: int
    learning_rate_scales: LearningRateScales


def plan_full_training(log: EventLog, hyperparameters: Hyperparameters) -> TrainingSchedule:
    spans = EventSpans(log.offsets[:-1], log.offsets[1:], log.offsets[1:] - 1)
    scales = LearningRateScales(1, np.ones(len(log.item_ids), np.float32))
    return TrainingSchedule(spans, hyperparameters.steps, scales)


def plan_fine_tuning(
    log: EventLog,
    trained_ends: EndOffsets,
    is_trained_item: Mask,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> TrainingSchedule:
    """For each user's events from `trained_ends` on, and all events on untrained items."""
    user_starts, ends, new_starts = log.offsets[:-1], log.offsets[1:], np.array(trained_ends)
    new_item_events = np.flatnonzero(~is_trained_item[log.items])  # may precede `trained_ends`
    np.minimum.at(new_starts, log.users[new_item_events], new_item_events)
    context_starts = np.maximum(user_starts, new_starts - hyperparameters.config.window)
    starts = np.where(new_starts < ends, context_starts, ends)

    # Rehearse as many events again from whole histories, to prevent forgetting.
    rehearsal_count = max(int((ends - starts).sum()), _MIN_REHEARSAL_EVENTS)
    is_rehearsed = rng.random(len(ends)) < rehearsal_count / len(log.items)
    if not (is_rehearsed & (ends - user_starts > 1)).any():
        is_rehearsed[:] = True
    spans = EventSpans(
        np.append(starts, user_starts[is_rehearsed]),
        np.append(ends, ends[is_rehearsed]),
        np.append(new_starts, ends[is_rehearsed]),
    )

    # The full learning rate would undo the previous run's annealing. So the encoder's rate, and
    # each item's, is scaled by the square root of the share of its events that is new.
    item_count = len(is_trained_item)
    new_counts = np.bincount(log.items[concatenate_ranges(new_starts, ends)], minlength=item_count)
    new_shares = new_counts / np.bincount(log.items, minlength=item_count).clip(min=1)
    new_share = float(new_counts.sum() / len(log.items))
    scales = LearningRateScales(
        max(new_share**0.5, _MIN_LEARNING_RATE_SCALE),
        np.sqrt(new_shares, dtype=np.float32).clip(min=_MIN_LEARNING_RATE_SCALE),
    )
    steps = int(hyperparameters.steps * min(new_share, _MAX_FINE_TUNING_SHARE))
    steps = min(max(steps, _MIN_FINE_TUNING_STEPS), hyperparameters.steps)
    return TrainingSchedule(spans, steps, scales)
