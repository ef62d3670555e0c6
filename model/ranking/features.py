"""The names of the features that a scorer reads, grouped by the signal that computes them.

A feature describes one item for one query, and never depends on the other candidates. Bundles
store weights by name, so a feature whose meaning changes needs a new name.
"""

import numpy as np
from numpy.typing import NDArray

from nextitem.model.arrays import Floats

EMBEDDING_FEATURES = (
    "network",  # BERT4Rec's score, minus that of the mean item
    "trained_users",  # log count of the users that the embedding was learned from
    "last_item_cosine",  # embedding cosine to the newest item, shrunk if either has few users
)
POPULARITY_FEATURES = (
    "popularity",  # log share of all first interactions
    "lift_24_days",  # log ratio of the share with this half-life to the next slower share
    "lift_4_days",
    "lift_day",
    "lift_3_hours",
    "lift_half_hour",
    "users",
    "age",  # log hours since the item's first event
    "repeat_rate",  # log of events per user, at training
    "purchase_count",  # log count of its buyers, at training
    "purchase_rate",  # log ratio of that count to the one that its user count predicts
    "top_popularity",  # how far its popularity prior exceeds that of the tenth item
)
REPEAT_FEATURES = (  # all are 0 for an item that is not in the history
    "repeat",
    "repeat_count",
    "repeat_slow",  # the count, decayed by 2% for each later event
    "repeat_fast",  # decayed by 30%
    "repeat_recency",  # by the number of later events
    "repeat_since",  # log hours since the newest event on the item
    "repeat_day",  # the count, in which an event of this age has weight 1/4
    "repeat_week",
    "repeat_month",
    "repeat_overdue",  # log ratio of the time since to the user's mean interval for the item
    "repeat_hour",  # how closely the time of day matches
    "repeat_carted",  # whether the newest event on the item was a cart
    "repeat_purchased",  # or a purchase
    "repeat_cart_count",  # log counts of the events on the item, by role
    "repeat_purchase_count",
    "repeat_like_count",
    "repeat_open_count",  # of those since its last purchase
)
COVISITATION_FEATURES = (
    "next_count",  # how often the item came directly after the newest item
    "next_share",
    "second_share",  # directly after the second newest
    "after_share",  # soon after the last few items, the newest weighing most
    "before_share",  # soon before them
    "near_count",  # in either direction, with slower decay over the history
    "near_share",
)
CO_PURCHASE_FEATURES = (
    "order_share",  # mean share of each basket item's orders that contain the item
    "small_order_share",  # the same, with each order weighted down by its line count
    "order_coverage",  # the share of basket items that it has been ordered with
    "pooled_order_share",  # over the orders of the basket's items and their content neighbors
    "order_lift",  # log ratio of that to the item's share of any orders
)
CONTENT_FEATURES = (
    "text_last",  # TF-IDF cosine to the newest item
    "text_max",  # the maximum over the last five items
    "text_recent",  # an exponentially weighted mean
    "text_mean",  # the mean over the last 30 items
    "price_gap",  # log price, minus the history's mean log price
)
# The keys are public: they name the parts of a score in an explanation.
FEATURES_BY_SIGNAL = {
    "model": EMBEDDING_FEATURES,
    "trend": POPULARITY_FEATURES,
    "repeat": REPEAT_FEATURES,
    "follow": COVISITATION_FEATURES + CO_PURCHASE_FEATURES,
    "content": CONTENT_FEATURES,
}
# Context features of the whole history, which the repeat signal computes.
HISTORY_FEATURES = (
    "history_length",
    "idle_time",
    "session_length",
    "last_carted",
    "last_purchased",
    "repeat_share",
    "purchase_share",
)
# Equal for all candidates of a query. They let the scorer adjust each signal's weight.
CONTEXT_FEATURES = (
    "history_length",
    "modelled_share",  # of the last few events, the share on items that the network knows
    "idle_time",  # log hours since the user's last event; 0 during a session
    "session_length",  # log count of the last session's events
    "last_carted",
    "last_purchased",
    "repeat_share",
    "purchase_share",  # of the history's events
    "mean_popularity",  # the mean of `users` over the last few items
    "mean_age",
    "basket_size",
)
SIGNAL_NAMES = tuple(FEATURES_BY_SIGNAL)
FEATURE_NAMES = (
    *(name for names in FEATURES_BY_SIGNAL.values() for name in names),
    *CONTEXT_FEATURES,
)
ITEM_FEATURE_COUNT = len(FEATURE_NAMES) - len(CONTEXT_FEATURES)
FEATURE_DTYPE = np.dtype([(name, np.float32) for name in FEATURE_NAMES])

Features = NDArray[np.void]  # [candidates] of FEATURE_DTYPE


_IS_IMPERSONAL = ~np.isin(FEATURE_NAMES, REPEAT_FEATURES + HISTORY_FEATURES)


def remove_history_features(matrix: Floats) -> Floats:
    """Return the [candidates, features] that a query with context items has without a history."""
    return matrix * _IS_IMPERSONAL


def as_matrix(features: Features) -> Floats:
    """Return a [candidates, features] view."""
    return features.view(np.float32).reshape(len(features), len(FEATURE_NAMES))
