"""The co-visitation changes that the store sends to a recommender."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextitem.model.data.histories import ItemKeys
from nextitem.times import Times

COVISITATION_WINDOW = 5  # how many of the user's preceding items an event is paired with


class Transitions(NamedTuple):
    """First interactions, each with the items of its user's preceding positive events."""

    items: ItemKeys  # [events]
    times: Times  # [events]
    previous: ItemKeys  # [events, COVISITATION_WINDOW], nearest first, padded with 0
    signs: NDArray[np.int8]  # [events]: 1 to add the transition, -1 to subtract it
