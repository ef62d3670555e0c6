from dataclasses import replace

import numpy as np
import pytest

from nextitem.times import DAY, SECOND
from nextitem.training.dataset import EventLog
from nextitem.training.evaluation.cases import build_cases
from nextitem.training.evaluation.split import (
    MIN_TRAINING_TRANSITIONS,
    Split,
    count_transitions,
    has_real_timestamps,
)

START_TIME = 1_700_000_000 * SECOND


def create_timed_log(sequences, compute_times):
    """`compute_times` takes each event's user and its index in that user's sequence."""
    log = EventLog.from_sequences(sequences)
    steps = np.arange(len(log.items)) - log.offsets[log.users]
    return replace(log, times=START_TIME + compute_times(log.users.astype(np.int64), steps))


@pytest.mark.parametrize("seed", range(40))
def test_the_default_split_leaves_enough_training_events_and_holds_out_later_ones(seed):
    rng = np.random.default_rng(seed)
    sequences = [list("abcdefgh")[: rng.integers(1, 3 + seed % 6)] for _ in range(30 + 9 * seed)]
    users_per_day, last_user = (
        rng.choice([1, 20]),
        rng.integers(len(sequences) // 2, len(sequences)),
    )
    log = create_timed_log(
        sequences,
        lambda user, step: np.minimum(user, last_user) // users_per_day * DAY + step * (seed % 2),
    )
    split = Split.choose_default(log)
    expected = min(MIN_TRAINING_TRANSITIONS, count_transitions(log, log.offsets[1:]))
    assert count_transitions(log, split.train_ends) >= expected
    if split.strategy == "time":
        validation_times, test_times = (
            held_out.log.times[[case.event for case in build_cases(held_out, "next", 9999)]]
            for held_out in (split.validation, split.test)
        )
        training_times = log.times[np.arange(len(log.items)) < split.train_ends[log.users]]
        assert training_times.max() < validation_times.min()
        assert validation_times.max() < test_times.min()


@pytest.mark.parametrize(
    ("compute_times", "expected"),
    [
        (lambda user, step: user // 3 * DAY, True),
        (lambda user, step: (user >= 60) * user * DAY, True),  # most users start on the first day
        (lambda user, step: step * SECOND, False),
    ],
)
def test_has_real_timestamps_accepts_dates_and_rejects_sequence_numbers(compute_times, expected):
    sequences = [list("abcdef")] * 99 + [list("abcdef") * 25]
    assert has_real_timestamps(create_timed_log(sequences, compute_times)) == expected


def test_a_bot_dominates_neither_the_repeat_share_nor_the_validation_cases():
    sequences = [[str((user + step) % 50) for step in range(10)] for user in range(300)]
    sequences.insert(295, ["bot"] * 1000)
    log = create_timed_log(sequences, lambda user, step: user * DAY + step * SECOND)
    assert log.repeat_share < 0.03
    assert len(build_cases(Split.by_time(log).validation, "next", 9999)) <= 60


def test_train_without_held_out_events_gives_no_report(make_model, tmp_path):
    assert make_model(tmp_path, [list("ABC")] * 30, steps=1).report is None
