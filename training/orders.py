"""Groups events into orders or, in a log with no orders, into sessions."""

import numpy as np

from nextitem.model.arrays import Indices, Mask
from nextitem.model.ranking.batch import SESSION_TIMEOUT
from nextitem.times import UNTIMED
from nextitem.training.dataset import EventLog

# A log has orders if this share of its timed events has the same time as the user's previous one.
_MIN_SIMULTANEOUS_SHARE = 0.1


def has_orders(log: EventLog) -> bool:
    timed_count = np.count_nonzero(log.times != UNTIMED)
    simultaneous_count = np.count_nonzero(~find_session_starts(log, 0))
    return bool(simultaneous_count >= _MIN_SIMULTANEOUS_SHARE * timed_count > 0)


def find_session_starts(log: EventLog, timeout: int) -> Mask:
    """[events]: a user's first event, an untimed one, or one over `timeout` after the previous."""
    is_start: Mask = log.times == UNTIMED
    is_start[1:] |= np.diff(log.times) > timeout
    is_start[log.offsets[:-1]] = True
    return is_start


def find_order_offsets(log: EventLog) -> Indices:
    """[orders + 1]: order n has the events `offsets[n]:offsets[n + 1]`."""
    is_start = find_session_starts(log, 0 if has_orders(log) else SESSION_TIMEOUT)
    return np.append(np.flatnonzero(is_start), len(is_start))
