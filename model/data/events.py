"""The event type, and the rule that decides whether two events are the same.

HTTP, Segment, files and merges all reach the event store through `classify_events`.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from nextitem.model.data.roles import EventRole, EventTypeMapping
from nextitem.times import SECOND, UNTIMED

PLACEHOLDER_IDS = frozenset({"undefined", "null", "[object Object]"})  # from JavaScript bugs
PLACEHOLDER_ID_MESSAGE = "This is JavaScript's text for a missing value; give the user's real id"
MAX_NEAR_MATCH_OFFSET = 600 * SECOND
ALIAS_PREFIX = "alias:"  # of an annotation that names an id which was merged into this user
LOGIN_ANNOTATION = "login"  # of a visitor id: the user that an imported file saw it log in as

_CURRENCY_CODE = re.compile(r"[A-Za-z]{3}")


class Event(NamedTuple):
    """One interaction of a user with an item."""

    user_id: str
    item_id: str  # empty in a refund of a whole order
    time: int | None = None  # microseconds since 1970; the store replaces None by the arrival time
    type: str | None = None
    event_id: str | None = None
    recommendation_id: str | None = None
    value: float | None = None  # the total for all units
    anonymous: bool = False  # whether `user_id` is a visitor's id, which a login may merge away
    order_id: str | None = None
    quantity: float | None = None  # None means 1 in a purchase, and all units in a refund
    currency: str | None = None  # ISO 4217
    import_id: int | None = None  # set by the store: the import that stored the event
    sent_time: int | None = None  # set by the store: the timestamp as sent, if it was in the future


class EventStatus(IntEnum):
    """The result of appending one event. Only an ACCEPTED event is stored."""

    ACCEPTED = 0
    DUPLICATE = 1
    CONFLICT = 2  # a duplicate order line whose value, quantity or currency differs
    TOO_OLD = 3  # outside the history limit or the retention period
    SUPPRESSED = 4  # dated before its user's erasure
    NOT_ANONYMOUS = 5  # for a known user, from a sender who may only write anonymous events


def parse_currency(text: str) -> str:
    """Return `text` as an upper-case currency code. Raises ValueError if it has another form."""
    if not _CURRENCY_CODE.fullmatch(text):
        raise ValueError("Give a three-letter ISO 4217 currency code, such as USD")
    return text.upper()


def is_order_line(event: Event, mapping: EventTypeMapping) -> bool:
    """Whether `event` is a purchase with an `order_id`."""
    return event.order_id is not None and mapping.get_role(event.type) is EventRole.PURCHASE


def group_order_lines(events: Sequence[Event], mapping: EventTypeMapping) -> list[list[Event]]:
    """Group purchases by user, order, item and currency. Every other event is a group of one."""
    groups: dict[object, list[Event]] = {}
    for index, event in enumerate(events):
        if is_order_line(event, mapping):
            key = event.user_id, event.order_id, event.item_id, event.currency
            groups.setdefault(key, []).append(event)
        else:
            groups[index] = [event]
    return list(groups.values())


def sum_order_lines(lines: Sequence[Event]) -> Event:
    """Return the first of `lines`, with the total `value` and `quantity` of all of them."""
    if len(lines) == 1:
        return lines[0]
    values = [line.value for line in lines if line.value is not None]
    total = round(sum(values), 6) if values else None
    return lines[0]._replace(
        value=total if total is None or math.isfinite(total) else max(values, key=abs),
        quantity=round(sum(line.quantity or 1 for line in lines), 6),
        recommendation_id=next(filter(None, (line.recommendation_id for line in lines)), None),
    )


def combine_order_lines(events: Sequence[Event], mapping: EventTypeMapping) -> list[Event]:
    """Add up the lines of one order and item. `events` is one request body or one message."""
    return list(map(sum_order_lines, group_order_lines(events, mapping)))


def classify_events(
    stored: Iterable[Event], new: Iterable[Event], mapping: EventTypeMapping
) -> list[EventStatus]:
    """Classify each new event of one user as ACCEPTED, DUPLICATE or CONFLICT.

    An event's identity is the first of these that it has:

    1. `order_id` and item, for a purchase. It also matches one stored purchase that has no
       `order_id`, by rule 2 or 3.
    2. `event_id` and item.
    3. Item, type and timestamp. UNTIMED rows may be real repeats, so each stored copy matches only
       one new row. An event whose time is None matches nothing.

    Args:
        stored: The user's stored events. Those on other items than the new ones may be omitted.
        new: The events to classify. Each is also compared with the accepted ones before it.
        mapping: Gives the role of each event type.
    """
    index = _IdentityIndex(mapping)
    for event in stored:
        index.add_event(event, is_stored=True)
    statuses = []
    for event in new:
        statuses.append(status := index.match_event(event))
        if status is EventStatus.ACCEPTED:
            index.add_event(event, is_stored=False)
    return statuses


def complete_purchases(
    stored: Sequence[Event], new: Iterable[Event], mapping: EventTypeMapping
) -> dict[int, Event]:
    """Give each stored purchase with no `order_id` that of the new order line which repeats it.

    Later copies of the line, and refunds of its order, can then find the purchase. It also gains
    a missing `quantity`, unless the line is a conflict.

    Returns:
        The purchases that change, by their index in `stored`.
    """
    index = _IdentityIndex(mapping)
    for event in stored:
        index.add_event(event, is_stored=True)
    for event in new:
        index.match_event(event)
    completed = {}
    for position, event in enumerate(stored):
        if line := index.matched_lines.get(id(event)):
            quantity = event.quantity or (line.quantity if _have_same_total(event, line) else None)
            completed[position] = event._replace(order_id=line.order_id, quantity=quantity)
    return completed


class _IdentityIndex:
    """One user's events, indexed by each of the three identities."""

    def __init__(self, mapping: EventTypeMapping) -> None:
        self._mapping = mapping
        self._by_order: dict[tuple[str | None, str], Event] = {}
        self._by_event_id: dict[tuple[str | None, str], Event] = {}
        self._by_content: defaultdict[tuple[object, ...], list[Event]] = defaultdict(list)
        self._untimed_counts: Counter[tuple[object, ...]] = Counter()
        self.matched_lines: dict[int, Event] = {}  # by the `id` of a purchase with no `order_id`

    def add_event(self, event: Event, *, is_stored: bool) -> None:
        if is_order_line(event, self._mapping):
            self._by_order[event.order_id, event.item_id] = event
        if event.event_id:
            self._by_event_id[event.event_id, _get_subject(event)] = event
        if event.time == UNTIMED and not is_stored:
            return
        for key in _get_content_keys(event):
            self._by_content[key].append(event)
            if event.time == UNTIMED:
                self._untimed_counts[key] += 1

    def match_event(self, event: Event) -> EventStatus:
        if is_order_line(event, self._mapping):
            return self._match_order_line(event)
        if event.event_id:
            is_duplicate = (event.event_id, _get_subject(event)) in self._by_event_id
        elif event.time == UNTIMED:
            [key] = _get_content_keys(event)
            is_duplicate = self._untimed_counts[key] > 0
            self._untimed_counts[key] -= is_duplicate
        else:
            is_duplicate = any(
                other.order_id == event.order_id or None in (other.order_id, event.order_id)
                for other in self._find_by_content(event)
            )
        return EventStatus.DUPLICATE if is_duplicate else EventStatus.ACCEPTED

    def _match_order_line(self, line: Event) -> EventStatus:
        original = self._by_order.get((line.order_id, line.item_id))
        if original is None:
            same_id = self._by_event_id.get((line.event_id, line.item_id))
            for other in filter(None, (same_id, *self._find_by_content(line))):
                is_purchase = self._mapping.get_role(other.type) is EventRole.PURCHASE
                if is_purchase and not other.order_id and id(other) not in self.matched_lines:
                    self.matched_lines[id(other)] = line
                    original = self._by_order[line.order_id, line.item_id] = other
                    break
            else:
                return EventStatus.ACCEPTED
        return EventStatus.DUPLICATE if _have_same_total(original, line) else EventStatus.CONFLICT

    def _find_by_content(self, event: Event) -> list[Event]:
        return [
            other for key in _get_content_keys(event) for other in self._by_content.get(key, ())
        ]


def _get_subject(event: Event) -> str:
    """The item id or, in a refund of a whole order, a string that identifies the order."""
    return event.item_id or f"\0{event.order_id}"


def _get_content_keys(event: Event) -> list[tuple[object, ...]]:
    if event.time is None:
        return []
    subject, event_type = _get_subject(event), (event.type or "").casefold()
    if event.sent_time is None:
        return [(subject, event_type, event.time)]
    return [(subject, event_type, event.time), (subject, event_type, event.sent_time)]


def _have_same_total(first: Event, second: Event) -> bool:
    """Compare the fields that both lines have. Without two values, `quantity` defaults to 1."""
    if first.currency and second.currency and first.currency != second.currency:
        return False
    same_quantity = math.isclose(first.quantity or 1, second.quantity or 1)
    if first.value is None or second.value is None:
        return same_quantity
    return math.isclose(first.value, second.value, abs_tol=1e-6) and (
        same_quantity or None in (first.quantity, second.quantity)
    )


def find_near_matches(
    stored: Sequence[Event], new: Sequence[Event], mapping: EventTypeMapping
) -> list[Event]:
    """Find one user's new purchases that probably repeat a posted purchase, yet are no duplicates.

    A shop's export may date an order a little differently from its live event. So a near match is
    within MAX_NEAR_MATCH_OFFSET of a posted purchase of its item, where either lacks an `order_id`.
    Each stored purchase matches at most one new one.
    """

    def is_purchase(event: Event) -> bool:
        return mapping.get_role(event.type) is EventRole.PURCHASE and event.time != UNTIMED

    purchases = list(filter(is_purchase, new))
    posted = [event for event in stored if event.import_id is None and is_purchase(event)]
    candidates: defaultdict[str, list[Event]] = defaultdict(list)
    for event, status in zip(posted, classify_events(purchases, posted, mapping), strict=True):
        if status is EventStatus.ACCEPTED:  # it has no exact copy among the new events
            candidates[event.item_id].append(event)
    matches = []
    for event, status in zip(purchases, classify_events(stored, purchases, mapping), strict=True):
        for other in candidates[event.item_id] if status is EventStatus.ACCEPTED else ():
            offset = abs((event.time or 0) - (other.time or 0))
            if offset <= MAX_NEAR_MATCH_OFFSET and not (event.order_id and other.order_id):
                candidates[event.item_id].remove(other)
                matches.append(event)
                break
    return matches
