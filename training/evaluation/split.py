"""Splits each user's events into consecutive training, validation and test ranges."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nextitem.errors import UserError
from nextitem.times import DAY, UNTIMED
from nextitem.training.dataset import EndOffsets, EventLog

SplitStrategy = Literal["last", "time"]

MIN_TRAINING_TRANSITIONS = 20


def find_end_offsets(log: EventLog, timestamp: int) -> EndOffsets:
    """The end of each user's events at or before `timestamp`."""
    counts = np.add.reduceat(log.times <= timestamp, log.offsets[:-1], dtype=int)
    ends: EndOffsets = log.offsets[:-1] + counts
    return ends


def count_transitions(log: EventLog, ends: EndOffsets) -> int:
    """The number of pairs of consecutive positive events of one user, before `ends`."""
    if not len(ends):
        return 0
    lengths = np.add.reduceat(log.compute_positive_mask(ends), log.offsets[:-1], dtype=int)
    return int((lengths - 1).clip(min=0).sum())


def has_real_timestamps(log: EventLog) -> bool:
    """Whether the times are wall-clock times, and not per-user sequence numbers."""
    timestamps = log.times[log.times != UNTIMED]
    if len(timestamps) < min(len(log.times) / 10, 4000):
        return False
    distinct = np.unique(timestamps[:: len(timestamps) // 100_000 + 1])
    if np.ptp(distinct) > 7 * DAY:  # sequence numbers, read as seconds, never span a week
        return len(distinct) >= 10
    first_times = log.times[log.offsets[:-1]]
    common_start_count = np.count_nonzero(first_times == timestamps.min())
    is_sequence_number = 1 < len(first_times) < 2 * common_start_count
    return not is_sequence_number and len(distinct) >= 100


@dataclass(frozen=True)
class EvaluationSet:
    """A log whose last events are held out as evaluation cases."""

    strategy: SplitStrategy
    log: EventLog
    train_ends: EndOffsets  # of the events that the model and the baselines were fitted to
    case_starts: EndOffsets  # of the held-out events


@dataclass(frozen=True)
class Split:
    strategy: SplitStrategy
    log: EventLog
    train_ends: EndOffsets
    validation_ends: EndOffsets  # the remaining events are the test set

    @classmethod
    def leave_last_out(cls, log: EventLog) -> Split:
        """Test on each user's last event, and validate on the one before, if they have three."""
        is_held_out, ends = np.diff(log.offsets) >= 3, log.offsets[1:]
        if count_transitions(log, ends - 2 * is_held_out) < MIN_TRAINING_TRANSITIONS:
            is_held_out[:] = False
        times = log.times if has_real_timestamps(log) else np.full(len(log.times), UNTIMED)
        # Time-decayed popularity would leak other users' future events.
        log = replace(log, times=times, shared_clock=False)
        return cls("last", log, ends - 2 * is_held_out, ends - is_held_out)

    @classmethod
    def by_time(cls, log: EventLog, after: int = UNTIMED) -> Split:
        """Test on the last tenth of the events, and validate on the tenth before it.

        The test set has only events later than `after`, and at most half of them.
        """
        times = np.sort(log.times[log.is_positive & (log.times != UNTIMED)])
        held_out_count = min(int(np.count_nonzero(log.is_positive)) // 10, len(times) // 4)
        new_count = len(times) - int(times.searchsorted(after, "right"))
        cutoffs: list[int] = []  # the last timestamps of validation and of training
        for size in min(held_out_count, new_count // 2), held_out_count:
            if not 0 < size < len(times):
                break
            # Events with equal timestamps stay together, and no set is empty.
            cutoffs.append(min(times[-size - 1], times[-1] - 1))
            times = times[: times.searchsorted(cutoffs[-1], "right")]
        transition_count = 0
        if len(cutoffs) == 2 and cutoffs[0] >= after:
            validation_ends, train_ends = (find_end_offsets(log, cutoff) for cutoff in cutoffs)
            transition_count = count_transitions(log, train_ends)
        if transition_count < MIN_TRAINING_TRANSITIONS:
            raise UserError(
                f"A split by time leaves {transition_count} training transitions, and the minimum "
                f"is {MIN_TRAINING_TRANSITIONS}: use --split last."
            )
        return cls("time", log, train_ends, validation_ends)

    @classmethod
    def choose_default(cls, log: EventLog) -> Split:
        """By time if the timestamps allow it, and otherwise leave-last-out."""
        with suppress(UserError):
            if has_real_timestamps(log):
                return cls.by_time(log)
        return cls.leave_last_out(log)

    @property
    def validation(self) -> EvaluationSet:
        """Its log excludes the test events, so they cannot leak into what is learned.

        That log is a copy of most events, so it is not cached.
        """
        log, starts = self.log.truncate(self.validation_ends), self.log.offsets[:-1]
        ends = log.offsets[:-1] + (self.train_ends - starts)[self.validation_ends > starts]
        return EvaluationSet(self.strategy, log, ends, ends)

    @property
    def test(self) -> EvaluationSet:
        train_ends = self.validation_ends if self.strategy == "time" else self.train_ends
        return EvaluationSet(self.strategy, self.log, train_ends, self.validation_ends)
