"""Order lines: which purchase each refund applies to, and how much of it is refunded."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextitem.model.arrays import Mask
from nextitem.model.data.events import Event
from nextitem.model.data.roles import EventRole, EventRoles, EventTypeMapping, resolve_feedback
from nextitem.times import HOUR, UNTIMED, Times

# A refund with no earlier purchase applies to one up to this much later, since the two may have
# been delivered out of order or dated by different clocks.
MAX_REFUND_LEAD = HOUR

_VALUE_TOLERANCE = 1e-6


class Refund(NamedTuple):
    event: Event
    amount: float  # not negative, and in the purchase's currency


class OrderLine(NamedTuple):
    purchase: Event
    refunds: list[Refund]  # their amounts never add up to more than the purchase's value
    is_returned: bool  # whether the line is refunded in full


def match_refunds(events: Sequence[Event], mapping: EventTypeMapping) -> list[OrderLine]:
    """Return an `OrderLine` for each purchase among one user's time-ordered `events`.

    A refund with an `order_id` applies to that order's line of its item or, if it has no item, to
    all of its lines, whatever their times. Any other refund applies to the latest purchase of its
    item that is not yet refunded in full, preferring one with the same `recommendation_id`.
    """
    balances: dict[int, _Balance] = {}  # by index in `events`
    refund_indices = []
    for index, event in enumerate(events):
        role = mapping.get_role(event.type)
        if role is EventRole.PURCHASE:
            balances[index] = _Balance(event)
        elif role is EventRole.REFUND:
            refund_indices.append(index)
    if refund_indices:
        unmatched = _match_by_order(events, balances, refund_indices)
        _match_by_time(events, balances, unmatched)
    return [OrderLine(line.purchase, line.refunds, line.is_returned) for line in balances.values()]


class _Balance:
    """The part of one purchase that is not yet refunded."""

    __slots__ = ("is_returned", "purchase", "quantity", "refunds", "value")

    def __init__(self, purchase: Event) -> None:
        self.purchase = purchase
        self.value = max(purchase.value or 0, 0)
        self.quantity = purchase.quantity or 1
        self.refunds: list[Refund] = []
        self.is_returned = False

    def apply_refund(self, refund: Event, value: float | None, quantity: float | None) -> None:
        """Refund `value`, or else the price of `quantity` units, or else the whole balance."""
        if self.is_returned:
            return
        if not value and quantity and quantity < self.quantity:
            value = (self.purchase.value or 0) * quantity / (self.purchase.quantity or 1)
        has_value = self.value > 0
        amount = min(abs(value or self.value), self.value)
        self.refunds.append(Refund(refund, amount))
        self.value -= amount
        self.quantity -= quantity or 0
        if has_value:
            self.is_returned = self.value < _VALUE_TOLERANCE
        else:
            self.is_returned = not quantity or self.quantity <= 0


def _get_refund_value(refund: Event, purchase: Event) -> float | None:
    """A value in another currency than the purchase's cannot be subtracted from it."""
    currencies = {refund.currency, purchase.currency} - {None}
    return refund.value if len(currencies) < 2 else None


def _refund_line(line: _Balance, refund: Event) -> None:
    line.apply_refund(refund, _get_refund_value(refund, line.purchase), refund.quantity)


def _match_by_order(
    events: Sequence[Event], balances: dict[int, _Balance], refund_indices: list[int]
) -> list[int]:
    """Apply the refunds whose order is known. Returns the indices of the others."""
    orders: defaultdict[str | None, dict[str, _Balance]] = defaultdict(dict)
    for line in balances.values():
        if line.purchase.order_id:
            orders[line.purchase.order_id][line.purchase.item_id] = line
    unmatched = []
    for index in refund_indices:
        refund = events[index]
        lines = orders.get(refund.order_id, {})
        if refund.item_id in lines:
            _refund_line(lines[refund.item_id], refund)
        elif refund.item_id:
            unmatched.append(index)
        else:  # a value below the order's balance is divided among its lines in proportion
            order_value = sum(line.value for line in lines.values())
            for line in lines.values():
                value = abs(_get_refund_value(refund, line.purchase) or order_value)
                if value >= order_value:
                    line.apply_refund(refund, None, None)
                elif line.value:
                    line.apply_refund(refund, line.value * value / order_value, None)
    return unmatched


def _match_by_time(
    events: Sequence[Event], balances: dict[int, _Balance], refund_indices: list[int]
) -> None:
    open_lines: defaultdict[str, list[_Balance]] = defaultdict(list)  # by item, oldest first
    early_refunds: defaultdict[str, list[Event]] = defaultdict(list)
    for index in sorted([*balances, *refund_indices]):
        event = events[index]
        lines = open_lines[event.item_id]
        if index in balances:
            lines.append(balances[index])
            min_time = (event.time or 0) - MAX_REFUND_LEAD
            refunds = [r for r in early_refunds.pop(event.item_id, ()) if (r.time or 0) >= min_time]
        else:
            refunds = [event]
        for refund in refunds:
            while lines and lines[-1].is_returned:
                lines.pop()
            if line := _find_refunded_line(lines, refund):
                _refund_line(line, refund)
            elif refund is event and refund.time != UNTIMED:
                early_refunds[event.item_id].append(refund)


def _find_refunded_line(lines: list[_Balance], refund: Event) -> _Balance | None:
    latest = None
    for line in reversed(lines):
        if line.is_returned or (refund.order_id and line.purchase.order_id):
            continue
        if refund.recommendation_id in (None, line.purchase.recommendation_id):
            return line
        latest = latest or line
    return latest


def find_unresolvable_events(
    pairs: NDArray[np.integer], roles: EventRoles, is_excluded: Mask
) -> Mask:
    """The refunds and returned purchases that a training log must omit to agree with the store.

    In a log, a refund cancels the latest purchase of its item, so a replay sees both in time order.
    That is wrong for a partial refund, and for one that names another order. The caller also omits
    the refunds that have no item.

    Args:
        pairs: [events], one number for each user and item. Each user's events are in time order.
        roles: [events].
        is_excluded: [events], the refunds and the purchases that `match_refunds` finds returned.
    """
    sale_roles = np.where(roles == EventRole.DISLIKE, np.uint8(EventRole.PASSIVE), roles)
    is_cancelled = ~resolve_feedback(pairs, sale_roles)[0]
    is_mismatched = (roles == EventRole.PURCHASE) & (is_cancelled != is_excluded)
    return is_excluded & np.isin(pairs, pairs[is_mismatched])


def align_order_times(
    users: NDArray[np.integer], times: Times, order_keys: NDArray[np.integer]
) -> Times:
    """Return `times`, changed so that equal times within a user identify an order.

    Training takes a user's events that share a time for one order. So the lines of an order get the
    time of its first line, and an order that shares a time with another moves on by a microsecond.
    Sort each user's events by the result, stably.

    Args:
        users: [events], the index of each event's user.
        times: [events], in time order within each user. UNTIMED is left as it is.
        order_keys: [events], a hash or an index of each purchase's `order_id`, or 0 for none.
    """
    lines = np.flatnonzero((order_keys != 0) & (times != UNTIMED))
    if not len(lines):
        return times
    lines = lines[np.lexsort((order_keys[lines], users[lines]))]
    starts_order = np.append(True, (np.diff(users[lines]) != 0) | (np.diff(order_keys[lines]) != 0))
    first_lines = lines[starts_order]

    by_position = first_lines.argsort()
    order_users, order_times = users[first_lines][by_position], times[first_lines][by_position]
    is_tied = np.append(False, (np.diff(order_users) == 0) & (np.diff(order_times) == 0))
    indices = np.arange(len(first_lines))
    tie_ranks = np.empty(len(first_lines), np.int64)
    tie_ranks[by_position] = indices - np.maximum.accumulate(np.where(is_tied, 0, indices))

    aligned = times.copy()
    aligned[lines] = (times[first_lines] + tie_ranks)[starts_order.cumsum() - 1]
    return aligned
