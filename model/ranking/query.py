"""The recommender's input, a `Query`, and its output, a `Ranking`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nextitem.model.data.histories import EMPTY_ITEM_KEYS, History, ItemKeys
from nextitem.model.item_index.filters import Filter

EMPTY_HISTORY = History()

SeenMode = Literal["exclude", "include", "only", "purchased"]
Objective = Literal["next", "purchase"]
Placement = Literal["pin", "explore"]


class Pin(NamedTuple):
    item_id: str
    position: int  # from 1, counted across pages


class Boost(NamedTuple):
    filters: tuple[Filter, ...]  # an item must pass all of them
    factor: float  # multiplies the item's odds


class Query(NamedTuple):
    history: History = EMPTY_HISTORY
    k: int = 10
    categories: Sequence[str] = ()  # an item must be in one of them, unless there are none
    exclude: ItemKeys = EMPTY_ITEM_KEYS
    served: ItemKeys = EMPTY_ITEM_KEYS  # the items of earlier pages, in order
    seen: SeenMode | None = None  # None selects the default of `get_seen_mode`
    candidates: Sequence[str] | None = None  # rank only these ids, unknown ones included
    similar_to: str | None = None  # rank by similarity to this item
    trending: bool = False  # use the history only to exclude items
    together: Sequence[str] = ()  # rank by co-purchase with this basket
    filters: tuple[Filter, ...] = ()  # an item must pass all of them
    distinct: str | None = None  # at most one item for each value of this field
    diversity: float = 0
    explore: float = 0
    pins: tuple[Pin, ...] = ()
    boosts: tuple[Boost, ...] = ()
    explain: bool = False
    objective: Objective = "next"
    weight_by: str | None = None  # multiply the odds by (this field / its median) ** weight
    weight: float = 0.5
    personalization: float = 1  # with `candidates`: 0 keeps their order, and 1 ignores it

    @property
    def context_item_ids(self) -> Sequence[str]:
        """The basket, or the item of `similar_to`."""
        return self.together if self.similar_to is None else (self.similar_to,)

    def get_seen_mode(self, model_default: SeenMode) -> SeenMode:
        """Most purchases follow a view of the item, so that objective includes seen items."""
        return self.seen or ("include" if self.objective == "purchase" else model_default)


@dataclass(slots=True)
class Explanation:
    because: list[tuple[str, float]]  # history items, and how much each raised the score
    signals: dict[str, float]  # by signal, and any `boost`, `weight` or `position`; sum: the score
    reason: str  # the key of `signals`, or the placement, that put the item in the list
    placement: Placement | None = None  # the rule that set the item's position, if any


@dataclass(slots=True)
class Ranking:
    item_ids: list[str]
    keys: bytes  # the keys of `item_ids`, concatenated
    scores: list[float]
    source: Literal["model", "trending"]
    has_more: bool  # whether another item qualifies for a next page
    explanations: list[Explanation] | None = None
