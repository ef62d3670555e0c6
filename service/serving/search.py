"""Pages of items, for `GET /items`.

A cursor is the sort key of the previous page's last item. So it is valid on any replica, and an
item that stays in the catalogue is on exactly one page.
"""

import asyncio
import heapq
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from nextitem.model.arrays import Mask
from nextitem.model.item_index.filters import AGE_FIELD, Filter
from nextitem.model.item_index.index import BLOCKED, CATALOGUED, LABEL_SEPARATOR, ItemIndex
from nextitem.model.recommender import Recommender
from nextitem.service.problems import build_validation_error
from nextitem.service.throttle import background_throttle

SortKey = tuple[int, int, str]  # the match's rank, the length of the title and id, and the id

_SORT_KEY_ADAPTER = TypeAdapter(SortKey)
_EXACT_ID, _PREFIX, _ALL_WORDS, _STEM_OR_CATEGORY = range(4)
_ROWS_PER_SLICE = 4_000
# What is left of an English plural is a prefix of its singular: tents, boxes, batteries.
_PLURAL_SUFFIX = re.compile(r"(?<=\w\w\w)(?:ies|(?<=x)es|(?<=[cs]h|ss)es|(?<!s)s)$")


class SearchPage(NamedTuple):
    item_ids: list[str]
    cursor: str | None
    total: int | None


class ItemSearchQuery(NamedTuple):
    text: str = ""
    filters: Sequence[Filter] = ()
    blocked: bool | None = None


async def search_index(
    index: ItemIndex, recommender: Recommender, query: ItemSearchQuery, limit: int, cursor: str = ""
) -> SearchPage:
    """Return up to `limit` items after `cursor`: the best matches of the text, or in order of id.

    `recommender` supplies the items' ages, and the ids that only events or the model know.
    """
    last_key = _decode_cursor(cursor) if cursor else (0, 0, "")
    mask = await asyncio.to_thread(_compute_row_mask, index, recommender, query)
    keys: list[SortKey] = []
    if query.text:
        total, slices = 0, _match_text(index, recommender, query, mask)
        while True:
            async with background_throttle.acquire_time_slice():
                if (matches := next(slices, None)) is None:
                    break
                total += len(matches)
                keys = heapq.nsmallest(limit + 1, keys + [key for key in matches if key > last_key])
    else:
        total = int(np.count_nonzero(mask))
        keys = [(0, 0, i) for i in index.list_ids_in_order(mask, last_key[2], limit + 1)]
    return SearchPage(
        [item_id for _, _, item_id in keys[:limit]],
        _encode_cursor(keys[limit - 1]) if len(keys) > limit else None,
        None if cursor else total,
    )


def _compute_row_mask(index: ItemIndex, recommender: Recommender, query: ItemSearchQuery) -> Mask:
    flags = index.flags
    mask: Mask = flags & CATALOGUED > 0
    if query.blocked:  # deleted items too, or their blocks could not be found
        mask = flags & BLOCKED > 0
    elif query.blocked is not None:
        mask &= flags & BLOCKED == 0
    for item_filter in query.filters:
        if item_filter.field == AGE_FIELD:
            rows = np.flatnonzero(mask)
            mask[rows] = recommender.match_filters(index.get_item_ids(rows), [item_filter])
        else:
            mask &= index.fields.compute_filter_mask(item_filter)[: len(mask)]
    return mask


def _match_text(
    index: ItemIndex, recommender: Recommender, query: ItemSearchQuery, mask: Mask
) -> Iterator[list[SortKey]]:
    """Yield the sort keys of the matching items, a bounded number of rows at a time."""
    words = query.text.casefold().split()
    stems = [_PLURAL_SUFFIX.sub("", word) for word in words]
    longest_stem = max(stems or [""], key=len)

    def create_sort_key(item_id: str, name: str) -> SortKey:
        if item_id == query.text:
            rank = _EXACT_ID
        elif all(word in name for word in words):
            rank = _PREFIX if name.startswith(words[0]) else _ALL_WORDS
        else:
            rank = _STEM_OR_CATEGORY
        return rank, len(name), item_id

    labels = index.search_labels
    for start in range(0, len(mask), _ROWS_PER_SLICE):
        stop = min(start + _ROWS_PER_SLICE, len(mask))
        rows = labels.find_candidate_rows(longest_stem.encode(), start, stop)
        rows = [row for row in rows if mask[row]]
        yield [
            create_sort_key(item_id, label.partition(LABEL_SEPARATOR)[0])
            for item_id, label in zip(index.get_item_ids(rows), labels.get_many(rows), strict=True)
            if all(stem in label for stem in stems)
        ]
    if query.blocked:
        return
    snapshot = recommender.snapshot  # its item indices stay valid between slices
    items = np.flatnonzero(snapshot.item_table.flags[: snapshot.item_count] == 0)
    items = items[snapshot.popularity.are_known(items)]
    for start in range(0, len(items), _ROWS_PER_SLICE):
        item_ids = snapshot.item_table.get_item_ids(items[start : start + _ROWS_PER_SLICE])
        item_ids = [i for i in item_ids if all(word in i.casefold() for word in words)]
        if query.filters and item_ids:
            item_ids = list(compress(item_ids, recommender.match_filters(item_ids, query.filters)))
        yield [create_sort_key(item_id, item_id.casefold()) for item_id in item_ids]


def _encode_cursor(key: SortKey) -> str:
    return urlsafe_b64encode(_SORT_KEY_ADAPTER.dump_json(key)).rstrip(b"=").decode()


def _decode_cursor(cursor: str) -> SortKey:
    try:
        return _SORT_KEY_ADAPTER.validate_json(urlsafe_b64decode(cursor + "=="))
    except ValueError:
        hint = "Give the cursor of the previous page unchanged"
        raise build_validation_error("cursor", hint) from None
