"""The network's inputs besides the item: the time gap before each event, and the event's role."""

import math

import numpy as np
from numpy.typing import NDArray

from nextitem.model.data.roles import EventRole, EventRoles
from nextitem.model.jit import kernel
from nextitem.times import SECOND, UNTIMED, Times

# Bucket 0 is an unknown gap and bucket 1 is under a second. Each further bucket doubles the gap.
GAP_BUCKET_COUNT = 28
POSITIVE_ROLE_COUNT = EventRole.LIKE + 1

ContextIds = NDArray[np.uint8]  # gap bucket * POSITIVE_ROLE_COUNT + role


@kernel
def compute_context_ids(offsets: NDArray[np.int64], times: Times, roles: EventRoles) -> ContextIds:
    """[events], for concatenated sequences. The gap before a sequence's first event is unknown."""
    context_ids = np.empty(len(times), np.uint8)
    for sequence in range(len(offsets) - 1):
        for event in range(offsets[sequence], offsets[sequence + 1]):
            bucket = 0
            if event > offsets[sequence] and times[event - 1] != UNTIMED:
                seconds = max(times[event] - times[event - 1], 0) // SECOND
                bucket = min(1 + math.frexp(seconds)[1], GAP_BUCKET_COUNT - 1)
            role = min(roles[event], POSITIVE_ROLE_COUNT - 1)
            context_ids[event] = bucket * POSITIVE_ROLE_COUNT + role
    return context_ids
