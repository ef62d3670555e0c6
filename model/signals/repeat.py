"""The repeat signal: the items in the user's history, and features of the history as a whole."""

import math

import numpy as np

from nextitem.model.arrays import CompactIndices, Floats, Indices
from nextitem.model.data.roles import EventRole
from nextitem.model.jit import kernel
from nextitem.model.ranking.batch import (
    MAX_AGE_HOURS,
    MAX_FEATURE_EVENTS,
    SESSION_TIMEOUT,
    AllowedItems,
    Candidates,
    QueryBatch,
    select_top_items,
)
from nextitem.model.ranking.features import HISTORY_FEATURES, REPEAT_FEATURES, Features
from nextitem.model.signals.interface import SignalInput
from nextitem.times import DAY, HOUR

_CANDIDATE_COUNT = 40
_CART, _PURCHASE, _LIKE = int(EventRole.CART), int(EventRole.PURCHASE), int(EventRole.LIKE)
# Event weights by lag, which is the number of later events.
_LAGS = np.arange(MAX_FEATURE_EVENTS, dtype=np.float32)
_SLOW_DECAY = 0.98**_LAGS
_FAST_DECAY = np.where(_LAGS < 100, 0.7**_LAGS, 0).astype(np.float32)
_RETRIEVAL_WEIGHTS = 0.997**_LAGS + _SLOW_DECAY + 4 * _FAST_DECAY


class RepeatSignal:
    source_name = "own"
    feature_names = (*REPEAT_FEATURES, *HISTORY_FEATURES, "basket_size")

    def retrieve_candidates(self, inputs: SignalInput, scale: int) -> Indices:
        """The history's most frequent and most recent items."""
        accumulator = inputs.workspace.score_accumulator
        return _retrieve_candidates(
            inputs.batch, inputs.allowed, accumulator, _CANDIDATE_COUNT * scale
        )

    def add_features(self, inputs: SignalInput, candidates: Candidates, features: Features) -> None:
        _add_features(inputs.batch, candidates, inputs.workspace.candidate_numbers, features)


@kernel
def _retrieve_candidates(
    batch: QueryBatch, allowed: AllowedItems, accumulator: Floats, count: int
) -> Indices:
    output = np.full((len(batch.starts), count), -1)
    touched = np.empty(MAX_FEATURE_EVENTS + 1, np.intp)
    for row in range(len(output)):
        stop, touched_count = batch.offsets[row + 1] - batch.context_counts[row], 0
        for lag in range(stop - batch.offsets[row]):
            item = batch.items[stop - 1 - lag]
            touched[touched_count] = item
            touched_count += accumulator[item] == 0
            accumulator[item] += _RETRIEVAL_WEIGHTS[lag]
        select_top_items(accumulator, touched[:touched_count], allowed, row, output[row])
    return output


@kernel
def _add_features(
    batch: QueryBatch, candidates: Candidates, candidate_numbers: CompactIndices, features: Features
) -> None:
    for row, now in enumerate(batch.request_times):
        start, stop = batch.offsets[row], batch.offsets[row + 1] - batch.context_counts[row]
        first, last = candidates.offsets[row], candidates.offsets[row + 1]
        for index in range(first, last):
            candidate_numbers[candidates.items[index]] = index + 1

        newest_hours, oldest_hours = np.empty(last - first), np.empty(last - first)
        distinct_count = session_length = purchase_count = 0
        for lag in range(stop - start):
            event = stop - 1 - lag
            item, time, role = batch.items[event], batch.times[event], batch.roles[event]
            purchase_count += role == _PURCHASE
            if session_length == lag and (
                lag == 0 or batch.times[event + 1] - time < SESSION_TIMEOUT
            ):
                session_length += 1
            if candidate_numbers[item] <= 0:  # -1 marks a counted item that is no candidate
                distinct_count += candidate_numbers[item] == 0
                candidate_numbers[item] = -1
                continue
            index = candidate_numbers[item] - 1
            record, hours = features[index], min(max(now - time, 0) / HOUR, MAX_AGE_HOURS)
            if not record["repeat"]:
                distinct_count += 1
                record["repeat"], newest_hours[index - first] = 1, hours
                record["repeat_recency"] = 1 / math.sqrt(1 + lag)
                record["repeat_carted"] = role == _CART
                record["repeat_purchased"] = role == _PURCHASE
            oldest_hours[index - first] = hours
            record["repeat_count"] += 1
            record["repeat_cart_count"] += role == _CART
            record["repeat_purchase_count"] += role == _PURCHASE
            record["repeat_like_count"] += role == _LIKE
            record["repeat_open_count"] += record["repeat_purchase_count"] == 0
            record["repeat_slow"] += _SLOW_DECAY[lag]
            record["repeat_fast"] += _FAST_DECAY[lag]
            record["repeat_day"] += 1 / (1 + hours / 24) ** 2
            record["repeat_week"] += 1 / (1 + hours / (7 * 24)) ** 2
            record["repeat_month"] += 1 / (1 + hours / (30 * 24)) ** 2
            if 12 < hours < MAX_AGE_HOURS:
                phase = (now - time + DAY // 2) % DAY / DAY  # 0.5 at the same time of day
                record["repeat_hour"] += (1 - abs(phase - 0.5) * 2) ** 4

        idle_hours = 0.0
        if stop > start:
            idle_hours = min(max(now - batch.times[stop - 1], 0) / HOUR, MAX_AGE_HOURS)
        log_length, log_idle_hours = math.log1p(stop - start), math.log1p(idle_hours)
        log_session_length = math.log1p(session_length)
        for index in range(first, last):
            record = features[index]
            candidate_numbers[candidates.items[index]] = 0
            record["basket_size"] = batch.context_counts[row]
            if stop > start:
                record["history_length"] = log_length
                record["idle_time"] = log_idle_hours
                record["session_length"] = log_session_length
                record["last_carted"] = batch.roles[stop - 1] == _CART
                record["last_purchased"] = batch.roles[stop - 1] == _PURCHASE
                record["repeat_share"] = 1 - distinct_count / (stop - start)
                record["purchase_share"] = purchase_count / (stop - start)
            if record["repeat"]:
                hours, event_count = newest_hours[index - first], record["repeat_count"]
                if event_count > 1:
                    mean_interval = (oldest_hours[index - first] - hours) / (event_count - 1)
                    record["repeat_overdue"] = math.log((hours + 24) / (mean_interval + 24))
                record["repeat_since"] = math.log1p(hours)
                record["repeat_hour"] /= event_count + 1
                record["repeat_count"] = math.log(event_count)
                record["repeat_cart_count"] = math.log(1 + record["repeat_cart_count"])
                record["repeat_purchase_count"] = math.log(1 + record["repeat_purchase_count"])
                record["repeat_like_count"] = math.log(1 + record["repeat_like_count"])
                record["repeat_open_count"] = math.log(1 + record["repeat_open_count"])
                record["repeat_slow"] = math.sqrt(record["repeat_slow"])
                record["repeat_day"] = math.sqrt(record["repeat_day"])
                record["repeat_week"] = math.sqrt(record["repeat_week"])
                record["repeat_month"] = math.sqrt(record["repeat_month"])
        for event in range(start, stop):
            candidate_numbers[batch.items[event]] = 0
