"""A seeded, simulated shop for the demo, the tests and the scale benchmarks.

Items come in sets of six (one brand's machine, grinder, ... and beans), and twenty sets make an
aisle: eight brands, each in two or three colours. Each event has one of five planted causes, so a
test knows what a model should find. `add_orders` gives the events types and values.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from urllib.parse import quote

import duckdb
import numpy as np
from numpy.typing import NDArray

from nextitem.errors import UserError
from nextitem.model.data.roles import EventRole
from nextitem.times import DAY, SECOND
from nextitem.training.dataset import EventLog

# Each product is followed by the next, and the last is a consumable.
DEPARTMENTS = {
    "Coffee": ("Espresso Machine", "Grinder", "Tamper", "Milk Jug", "Cups", "Coffee Beans"),
    "Camping": ("Tent", "Sleeping Bag", "Sleeping Mat", "Lantern", "Stove", "Gas Canister"),
    "Cycling": ("Road Bike", "Helmet", "Bike Lock", "Bike Lights", "Pump", "Inner Tube"),
    "Baking": ("Stand Mixer", "Mixing Bowl", "Scales", "Loaf Tin", "Bread Knife", "Flour"),
    "Garden": ("Planter", "Trowel", "Garden Gloves", "Watering Can", "Shears", "Seeds"),
    "Pets": ("Dog Bed", "Collar", "Lead", "Dog Bowl", "Chew Toy", "Dog Food"),
    "Photography": ("Camera", "Lens", "Camera Bag", "Tripod", "Flash", "Film"),
    "Painting": ("Easel", "Canvas", "Brushes", "Palette", "Apron", "Oil Paints"),
}
BRANDS = ("Alder", "Birch", "Cedar", "Dune", "Ember", "Fjord", "Glen", "Reed")
COLOURS = {"Black": "#33383f", "Red": "#c8503c", "Blue": "#3c6fb4"}
PRICES = (180, 60, 28, 18, 14, 7)  # of the cheapest brand, by position in the set
SET_SIZE = 6
COLOUR_STRIDE = SET_SIZE * len(BRANDS)  # the index distance between a product's colours
AISLE_SIZE = SET_SIZE * 20
EVENT_TYPES = {
    EventRole.VIEW: "view",
    EventRole.CART: "cart",
    EventRole.PURCHASE: "purchase",
    EventRole.LIKE: "like",
    EventRole.DISLIKE: "dislike",
    EventRole.REFUND: "refund",
}
# An image is the SVG path for the item's position in its set, filled with the item's colour.
SHAPES = (
    "M4 12 8 3 12 12Z",
    "M4 4H12V12H4Z",
    "M8 3 13 8 8 13 3 8Z",
    "M6 3H10L12 13H4Z",
    "M3 6H13A5 6 0 0 1 3 6Z",
    "M8 4A4 4 0 1 0 8 12A4 4 0 1 0 8 4Z",
)
MAX_ITEMS_WITH_IMAGES = 10_000  # a larger catalogue has none
NEW_YEAR_2026 = 20_454 * DAY
USERS_PER_BLOCK = 10_000  # bounds the working memory


class EventCause(IntEnum):
    TASTE = 0  # an item from one of the user's two aisles
    FOLLOW_ON = 1  # the next product in the previous event's set
    REPEAT = 2  # the user's consumable
    TREND = 3  # an item whose popularity peaks this week
    BROWSE = 4  # any item, sampled by popularity


CAUSE_PROBABILITIES = (0.33, 0.40, 0.08, 0.12, 0.07)


def get_follow_on_items(
    items: NDArray[np.integer], steps: NDArray[np.integer] | int = 1
) -> NDArray[np.int_]:
    return np.asarray(items - items % SET_SIZE + (items + steps) % SET_SIZE)


def describe_item(item: int) -> tuple[str, str]:
    """Return (title, category). Once the departments repeat, titles have a series number."""
    series, department = divmod(item // AISLE_SIZE, len(DEPARTMENTS))
    category = list(DEPARTMENTS)[department]
    colour, index = divmod(item % AISLE_SIZE, COLOUR_STRIDE)
    title = f"{BRANDS[index // SET_SIZE]} {DEPARTMENTS[category][item % SET_SIZE]}"
    title += f" {series + 1}" if series else ""
    return f"{title}, {list(COLOURS)[colour]}" if colour else title, category


def get_family_items(items: NDArray[np.integer]) -> NDArray[np.int_]:
    """Return the index of each item's variant in the first colour."""
    return np.asarray(items - items % AISLE_SIZE // COLOUR_STRIDE * COLOUR_STRIDE)


def _get_brands(items: NDArray[np.integer]) -> NDArray[np.int_]:
    return np.asarray(items % AISLE_SIZE % COLOUR_STRIDE // SET_SIZE)


def compute_prices(items: NDArray[np.integer]) -> NDArray[np.float64]:
    markup = (1 + 0.12 * _get_brands(items)) * (1 + 0.15 * (items // AISLE_SIZE % 4))
    return np.asarray((np.take(PRICES, items % SET_SIZE) * markup).round() - 0.01).round(2)


def compute_margins(items: NDArray[np.integer]) -> NDArray[np.float64]:
    """Return the profit on one unit. Accessories and dearer brands have the higher rates."""
    rates = 0.1 + 0.07 * (items % SET_SIZE) + 0.03 * _get_brands(items)
    return np.asarray(rates * compute_prices(items)).round(2)


def get_launch_days(items: NDArray[np.integer]) -> NDArray[np.float64]:
    """Return each item's age in days at the log's end. An aisle's last six items are new."""
    reverse_index = AISLE_SIZE - 1 - items % AISLE_SIZE
    return np.select([reverse_index < 3, reverse_index < SET_SIZE], [0, 6], np.inf)


@dataclass(frozen=True)
class SimulatedShop:
    """User u is `user-{u}`, and item i is `sim-{i}`."""

    log: EventLog
    causes: NDArray[np.int8]  # [events]
    has_orders: bool = False  # whether the event file has types, values and order ids

    def add_orders(self, seed: int = 0) -> SimulatedShop:
        """Return a copy whose events include orders, carts, refunds, variants and new items."""
        random, log = np.random.default_rng(seed), self.log
        items, times, roles = log.items.copy(), log.times.copy(), log.roles.copy()
        end = int(times.max())
        is_first_event = np.zeros(len(items), bool)
        is_first_event[log.offsets[:-1]] = True
        edges = np.unique(np.append(log.offsets[::USERS_PER_BLOCK], len(items)))
        for rows in map(slice, edges, edges[1:], strict=False):
            items[rows] = _sample_colours(random, items[rows], end - times[rows], len(log.item_ids))
            events = items[rows], times[rows], roles[rows]
            _create_orders(random, is_first_event[rows], self.causes[rows], *events)
        return SimulatedShop(
            replace(log, items=items, times=times, roles=roles), self.causes, has_orders=True
        )

    def write_events(self, path: Path, *, event_ids: bool = False) -> None:
        """Write CSV or Parquet, according to the suffix of `path`."""
        log, lengths = self.log, np.diff(self.log.offsets)
        users = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        columns: dict[str, NDArray[np.generic]] = {
            "user_index": users,
            "item_index": log.items,
            "microseconds": log.times,
        }
        select = "'user-' || user_index AS user_id, 'sim-' || item_index AS item_id"
        select += f", microseconds // {SECOND} AS timestamp"
        if event_ids:
            select += ", 'event-' || row_number() OVER () AS event_id"
        if self.has_orders:
            cents = (100 * compute_prices(np.arange(len(log.item_ids)))).round().astype(np.int32)
            columns |= {"role": log.roles, "cents": cents[log.items]}
            # The lines of an order share a time, and a refund directly follows its order.
            is_purchase = log.roles == EventRole.PURCHASE
            is_new_order = (np.diff(log.times, prepend=0) != 0) | (np.diff(users, prepend=-1) != 0)
            is_new_order[1:] |= ~is_purchase[:-1]
            columns["order_number"] = np.cumsum(is_purchase & is_new_order, dtype=np.int32)
            cases = " ".join(
                f"WHEN {role.value} THEN '{name}'" for role, name in EVENT_TYPES.items()
            )
            has_value = f"role IN ({EventRole.PURCHASE.value}, {EventRole.REFUND.value})"
            select += (
                f", CASE role {cases} END AS type, if({has_value}, cents / 100, NULL) AS value"
                f", if({has_value}, 'order-' || order_number, NULL) AS order_id"
            )
        _write_table(path, columns, select)

    def write_items(self, path: Path) -> None:
        items = np.arange(len(self.log.item_ids))
        titles, categories = zip(*map(describe_item, range(len(items))), strict=True)
        columns = {
            "item_id": self.log.item_ids,
            "title": [f"{title} (simulated)" for title in titles],
            "categories": categories,
            "price": compute_prices(items),
            "margin": compute_margins(items),
            "brand": np.take(BRANDS, _get_brands(items)),
            "colour": np.take(list(COLOURS), items % AISLE_SIZE // COLOUR_STRIDE),
            "family": [f"family-{first}" for first in get_family_items(items)],
        }
        if len(items) <= MAX_ITEMS_WITH_IMAGES:
            columns["image"] = list(map(_build_image_url, range(len(items))))
        _write_table(path, {name: np.array(values) for name, values in columns.items()}, "*")


def _build_image_url(item: int) -> str:
    hue = 45 * (item // AISLE_SIZE % len(DEPARTMENTS)) + 30
    colour = list(COLOURS.values())[item % AISLE_SIZE // COLOUR_STRIDE]
    svg = (
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'>"
        f"<path d='M0 0H16V16H0Z' fill='hsl({hue},45%,90%)'/>"
        f"<path d='{SHAPES[item % SET_SIZE]}' fill='{colour}'/></svg>"
    )
    return "data:image/svg+xml," + quote(svg, safe="/:='(),")


def _write_table(path: Path, columns: object, select: str) -> None:
    with duckdb.connect() as connection:
        connection.register("shop", columns)
        connection.execute(f"COPY (SELECT {select} FROM shop) TO ?", [str(path)])


def simulate_shop(
    *,
    users: int = 3_000,
    items: int = 960,
    events: int = 90_000,
    days: int = 90,
    end: int = NEW_YEAR_2026,
    seed: int = 0,
) -> SimulatedShop:
    """Return a shop whose events are all untyped.

    Args:
        users: The number of users, each of whom has at least one event.
        items: The number of items. A rare item may have no events.
        events: The exact number of events.
        days: The duration of the log.
        end: The time that every event precedes, in microseconds since 1970.
        seed: Equal arguments give an equal shop.
    """
    if events < users:
        raise UserError(f"{users:,} users need at least {users:,} events.")
    random = np.random.default_rng(seed)
    activity = random.lognormal(0, 0.7, users)
    lengths = 1 + random.multinomial(events - users, activity / activity.sum())
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    # Item i has the cumulative weights from popularity[i] to popularity[i + 1].
    popularity = np.concatenate([[0], np.cumsum(random.lognormal(0, 1.5, items))])
    peak_items = random.integers(items, size=days)  # the item that peaks on each day

    causes = np.empty(events, np.int8)
    item_indices = np.empty(events, np.int32)
    times = np.empty(events, np.int64)
    for user in range(0, users, USERS_PER_BLOCK):
        block = lengths[user : user + USERS_PER_BLOCK]
        rows = slice(offsets[user], offsets[user + len(block)])
        causes[rows] = random.choice(len(EventCause), block.sum(), p=CAUSE_PROBABILITIES)
        causes[offsets[user : user + len(block)]] = EventCause.TASTE
        ages = _sample_event_ages(random, block, causes[rows], days)
        item_indices[rows] = _sample_items(
            random, block, causes[rows], ages, popularity, peak_items
        )
        times[rows] = end - ages
    item_ids, roles = [f"sim-{item}" for item in range(items)], np.zeros(events, np.uint8)
    return SimulatedShop(EventLog(item_ids, offsets, item_indices, times, roles), causes)


def _sample_event_ages(
    random: np.random.Generator, lengths: NDArray[np.int64], causes: NDArray[np.int8], days: int
) -> NDArray[np.int64]:
    """Return each event's time before the log's end: whole seconds, distinct within a user."""
    last = np.cumsum(lengths) - 1
    user_indices = np.repeat(np.arange(len(lengths)), lengths)
    gaps = random.exponential(np.where(causes == EventCause.FOLLOW_ON, 0.002, 1))
    elapsed = np.cumsum(gaps)
    stop = elapsed[last] + random.exponential(1, len(lengths))
    start = (elapsed - gaps)[last + 1 - lengths]
    share = (stop[user_indices] - elapsed) / (stop - start)[user_indices]
    events_left = last[user_indices] - np.arange(len(user_indices)) + 1
    # Half of the users are active from the start, and the rest join at uniform times.
    tenure = np.minimum(random.uniform(0, 2, len(lengths)), 1) * days * DAY / SECOND
    return np.asarray(((share * tenure[user_indices]).astype(np.int64) + events_left) * SECOND)


def _sample_items(
    random: np.random.Generator,
    lengths: NDArray[np.int64],
    causes: NDArray[np.int8],
    ages: NDArray[np.int64],
    popularity: NDArray[np.float64],
    peak_items: NDArray[np.int64],
) -> NDArray[np.int64]:
    item_count, events = len(popularity) - 1, len(causes)

    def sample_popular(low: NDArray[np.int64], high: NDArray[np.int64]) -> NDArray[np.int64]:
        points = random.uniform(popularity[low], popularity[np.minimum(high, item_count)])
        return np.searchsorted(popularity, points, side="right") - 1

    user_indices = np.repeat(np.arange(len(lengths)), lengths)
    aisles = random.integers(item_count, size=(len(lengths), 2)) // AISLE_SIZE * AISLE_SIZE
    consumables = (
        sample_popular(aisles[:, 0], aisles[:, 0] + AISLE_SIZE) // SET_SIZE * SET_SIZE
        + SET_SIZE
        - 1
    )

    aisle = aisles[user_indices, (random.random(events) < 0.25).astype(int)]
    browsing = causes == EventCause.BROWSE
    items = sample_popular(
        np.where(browsing, 0, aisle), np.where(browsing, item_count, aisle + AISLE_SIZE)
    )
    items = np.where(causes == EventCause.REPEAT, consumables[user_indices], items)
    peak = np.abs(ages / DAY + random.normal(0, 3, events)).astype(int) % len(peak_items)
    items = np.where(causes == EventCause.TREND, peak_items[peak], items)

    position = np.arange(events)
    session_starts = np.maximum.accumulate(np.where(causes == EventCause.FOLLOW_ON, 0, position))
    # The last set may be incomplete.
    return np.minimum(
        get_follow_on_items(items[session_starts], position - session_starts), item_count - 1
    )


def _sample_colours(
    random: np.random.Generator, items: NDArray[np.int32], ages: NDArray[np.int64], item_count: int
) -> NDArray[np.int64]:
    """Replace some items by another colour, and any that is not yet launched by the first."""
    first = get_family_items(items)
    variants = first + COLOUR_STRIDE * random.integers(len(COLOURS), size=len(items))
    exists = (variants // AISLE_SIZE == first // AISLE_SIZE) & (variants < item_count)
    sampled = np.where(exists & (random.random(len(items)) < 0.3), variants, items)
    return np.where(ages < get_launch_days(sampled) * DAY, sampled, first)


def _create_orders(
    random: np.random.Generator,
    is_first_event: NDArray[np.bool_],
    causes: NDArray[np.int8],
    items: NDArray[np.int32],
    times: NDArray[np.int64],
    roles: NDArray[np.uint8],
) -> None:
    """Modify `items`, `times` and `roles` in place. `is_first_event` marks each user's first event.

    An event and its follow-ons are a session. Some sessions become orders, with one timestamp.
    """
    (starts,) = (causes != EventCause.FOLLOW_ON).nonzero()
    lengths = np.diff(starts, append=len(causes))
    is_repeat = causes[starts] == EventCause.REPEAT
    is_order = is_repeat | (random.random(len(starts)) < np.where(lengths > 1, 0.7, 0.2))
    is_purchase = is_order.repeat(lengths)
    times[is_purchase] = times[starts + lengths - 1].repeat(lengths)[is_purchase]
    browsing_roles = (EventRole.VIEW, EventRole.CART, EventRole.LIKE, EventRole.DISLIKE)
    roles[:] = random.choice(browsing_roles, len(roles), p=(0.9, 0.06, 0.03, 0.01))
    roles[is_purchase] = EventRole.PURCHASE

    # A one-event session before an order may view its first item, and one after it may refund.
    single_events = starts[(lengths == 1) & ~is_order]
    before = single_events[
        (random.random(len(single_events)) < 0.6) & (single_events + 1 < len(items))
    ]
    before = before[is_purchase[before + 1] & ~is_first_event[before + 1]]
    items[before] = items[before + 1]
    times[before] = np.maximum(times[before], times[before + 1] - 300 * SECOND)
    roles[before] = random.choice((EventRole.VIEW, EventRole.CART), len(before))
    after = single_events[
        (random.random(len(single_events)) < 0.04) & ~is_first_event[single_events]
    ]
    after = after[is_purchase[after - 1]]
    items[after], roles[after] = items[after - 1], EventRole.REFUND
