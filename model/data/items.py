"""A catalogue entry, and the rule by which an update changes one."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from nextitem.times import UNTIMED

# `item_id`, and any of `title`, `categories`, `available`, `attributes`, `blocked`, `added` and
# `deleted`.
ItemUpdateFields = Mapping[str, Any]

_WORD_BOUNDARY = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_COST_NAME = re.compile(
    r"\b(?:(?:unit|item|product)?costs?(?:price|peritem|ofgoods\w*)?|cogs"
    r"|(?:purchase|wholesale|supplier|buying) ?price)\b"
)
_CUSTOMER_COST_NAME = re.compile(r"\b(?:shipping|delivery) costs?\b")


class Item(NamedTuple):
    item_id: str
    title: str | None = None
    categories: Sequence[str] = ()
    available: bool = True
    attributes: Mapping[str, Any] = MappingProxyType({})
    blocked: bool = False
    added: int = UNTIMED  # time of arrival in the catalogue, in microseconds
    deleted: bool = False
    catalogued: bool = True  # False for an id that was never put, though it may be blocked

    @property
    def is_listable(self) -> bool:
        return self.available and not self.blocked and not self.deleted


def is_block_only(update: ItemUpdateFields) -> bool:
    return len(update) == 2 and "blocked" in update


def apply_item_update(
    item: Item, update: ItemUpdateFields, *, merge_attributes: bool, timestamp: int
) -> Item:
    """Return `item` after `update`. Fields that `update` omits keep their values.

    An update that only sets `blocked` neither adds an item nor restores a deleted one. A deletion
    keeps only `blocked` and `added`.

    Args:
        merge_attributes: Merge `attributes` by name, where None removes one, instead of replacing.
        timestamp: The arrival time of a new item, in microseconds.
    """
    item_id, title, categories, available, attributes, blocked, added, deleted, catalogued = item
    blocked = bool(update.get("blocked", blocked))
    if is_block_only(update):
        return item._replace(blocked=blocked)
    if update.get("deleted"):
        return Item(item_id, None, [], False, {}, blocked, update.get("added", added), True)
    if deleted or not catalogued:
        available, added = True, timestamp if added == UNTIMED else added
    if "attributes" in update:
        changes = update["attributes"] or {}
        if merge_attributes:
            attributes = {**attributes, **changes}
            for name, value in changes.items():
                if value is None:
                    del attributes[name]
        else:
            attributes = changes
    return Item(
        item_id,
        update.get("title", title),
        update.get("categories", categories) or [],
        update.get("available", available) is not False,
        attributes,
        blocked,
        update.get("added", added),
    )


@lru_cache(maxsize=1_024)
def is_cost_field(name: str) -> bool:
    """Return whether the attribute `name` holds the shop's own cost, which only admins may read."""
    words = _WORD_BOUNDARY.sub(" ", name).lower()
    return bool(_COST_NAME.search(_CUSTOMER_COST_NAME.sub("", words)))


def remove_cost_fields(value: Any) -> Any:
    """Return a copy of the JSON `value` without its cost fields, at any depth."""
    if isinstance(value, Mapping):
        return {
            name: remove_cost_fields(member)
            for name, member in value.items()
            if not is_cost_field(name)
        }
    return list(map(remove_cost_fields, value)) if isinstance(value, list) else value
