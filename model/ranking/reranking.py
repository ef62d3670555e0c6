"""The rules that apply after scoring: which candidates are listed, and at which positions."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nextitem.model.arrays import CompactIndices, Floats, Indices
from nextitem.model.data.histories import ItemKeys, hash_item_ids
from nextitem.model.data.roles import EventRole
from nextitem.model.jit import kernel
from nextitem.model.ranking import exploration
from nextitem.model.ranking.batch import (
    AllowedItems,
    Candidates,
    get_overrides,
    is_allowed,
    push_heap,
)
from nextitem.model.ranking.eligibility import Eligibility, RuleSet
from nextitem.model.ranking.features import Features
from nextitem.model.ranking.query import Placement, Query, SeenMode
from nextitem.model.ranking.state import RankingSnapshot
from nextitem.model.signals.content import compute_text_cosines
from nextitem.model.signals.interface import SignalInput

_DIVERSITY_PENALTY = 4  # of score, at `diversity=0.5`, for a duplicate of a listed item
_DIVERSITY_LOOKBACK = 10  # items of earlier pages
_DIVERSITY_EXTRA_CANDIDATES = 50  # beyond `k`
_POSITION_WEIGHT = 3  # the caller's order gives the candidate at position p the odds p ** -3


class Selection(NamedTuple):
    indices: list[int]  # into the query's candidates, in list order
    placements: dict[int, Placement]  # by such an index
    has_more: bool
    is_exhausted: bool  # whether no candidate that competes by score is left


@kernel
def select_top_k(candidates: Candidates, scores: Floats, k: int) -> tuple[Indices, Floats]:
    """Return [queries, k]: the indices in `scores` of each query's best, and those scores."""
    indices = np.zeros((len(candidates.offsets) - 1, k), np.intp)
    top_scores = np.full(indices.shape, -np.inf, np.float32)
    for row in range(len(indices)):
        row_indices, row_scores, count = indices[row], top_scores[row], 0
        for index in range(candidates.offsets[row], candidates.offsets[row + 1]):
            if scores[index] > row_scores[-1]:
                position, count = min(count, k - 1), count + 1
                while position and row_scores[position - 1] < scores[index]:
                    row_indices[position] = row_indices[position - 1]
                    row_scores[position] = row_scores[position - 1]
                    position -= 1
                row_indices[position], row_scores[position] = index, scores[index]
    return indices, top_scores


@kernel
def find_remaining(keys: ItemKeys, excluded_keys: ItemKeys) -> Indices:
    """Return the indices of the `keys` that are not among the few `excluded_keys`."""
    indices, count = np.empty(len(keys), np.intp), 0
    for index, key in enumerate(keys):
        match_count = 0
        for excluded_key in excluded_keys:
            match_count += key == excluded_key
        indices[count] = index
        count += match_count == 0
    return indices[:count]


def has_reranking_rules(query: Query) -> bool:
    return bool(query.pins or query.distinct or query.diversity or query.explore)


def compute_position_scores(query: Query, keys: ItemKeys) -> Floats:
    """Return what the order of `query.candidates` adds to the scores of the items `keys`."""
    named_keys = hash_item_ids(dict.fromkeys(query.candidates or ()))
    order = named_keys.argsort()
    positions = order[named_keys.searchsorted(keys, sorter=order)].astype(np.float32)
    scores: Floats = np.log1p(positions) * np.float32(
        (query.personalization - 1) * _POSITION_WEIGHT
    )
    return scores


def resolve_pins(
    snapshot: RankingSnapshot, query: Query, eligibility: Eligibility
) -> dict[int, int]:
    """Return each pinned item's position on this page, from 0. A pin obeys all rules but `seen`."""
    pins = sorted(query.pins, key=lambda pin: pin.position)
    keys, excluded_keys = hash_item_ids(pin.item_id for pin in pins), _get_excluded_keys(query)
    items = snapshot.item_table.find_indices(keys)
    is_eligible = (items >= 0) & eligibility.contains(items)
    positions: dict[int, int] = {}
    for index, (item_id, position) in enumerate(pins):
        is_named = query.candidates is None or item_id in query.candidates
        if is_eligible[index] and is_named and int(keys[index]) not in excluded_keys:
            positions.setdefault(int(items[index]), max(position - 1 - len(query.served), 0))
    return positions


def apply_reranking_rules(
    snapshot: RankingSnapshot,
    inputs: SignalInput,
    query: Query,
    items: Indices,
    scores: Floats,
    features: Features,
    pin_positions: dict[int, int],
    seed: int,
) -> Selection:
    """Reserve positions for pins, then for exploration, and fill the rest by score."""
    group_codes = (
        _get_group_codes(snapshot, query.distinct, items).tolist() if query.distinct else None
    )
    used_groups = set(_get_served_groups(snapshot, query).tolist())
    taken_indices: set[int] = set()

    def try_take(index: int) -> bool:
        if index in taken_indices or (group_codes and group_codes[index] in used_groups):
            return False
        taken_indices.add(index)
        if group_codes and group_codes[index] >= 0:
            used_groups.add(group_codes[index])
        return True

    reserved: dict[int, int] = {}  # candidate indices by position, which may be on a later page
    placements: dict[int, Placement] = {}
    for item, position in pin_positions.items():
        if try_take(index := int((items == item).argmax())):
            while position in reserved:
                position += 1
            reserved[position], placements[index] = index, "pin"

    if query.explore and (positions := exploration.choose_positions(query, seed)):
        priorities = exploration.compute_exploration_scores(
            snapshot, inputs.eligibility, items, features, seed
        )
        cold_count = np.count_nonzero(priorities > -np.inf)
        cold_indices = filter(try_take, (-priorities).argsort()[:cold_count].tolist())
        for position in positions:
            if position in reserved:
                distances = {
                    free: abs(free - position) for free in range(query.k) if free not in reserved
                }
                position = min(distances, key=distances.__getitem__, default=-1)
            if position < 0 or (index := next(cold_indices, -1)) < 0:
                break
            reserved[position], placements[index] = index, "explore"

    order = (-scores).argsort(kind="stable")
    if query.diversity:
        order = _apply_diversity(snapshot, inputs, query, items, scores, order, list(placements))
    remaining, indices = filter(try_take, order.tolist()), []
    for position in range(query.k):
        if position in reserved:
            indices.append(reserved.pop(position))
        elif (index := next(remaining, -1)) >= 0:
            indices.append(index)
        elif reserved:  # the list ends before a reserved position
            indices.append(reserved.pop(min(reserved)))
        else:
            break
    is_exhausted = next(remaining, -1) < 0
    return Selection(indices, placements, bool(reserved) or not is_exhausted, is_exhausted)


def select_top_item_per_group(
    snapshot: RankingSnapshot, inputs: SignalInput, query: Query, row: int
) -> Indices:
    """Return the most popular allowed item of enough `query.distinct` groups to fill a list."""
    eligibility, field = inputs.eligibility, query.distinct or ""
    if inputs.allowed.is_allowlist[row]:
        items = get_overrides(inputs.allowed, row).astype(np.intp) >> 2
        return items[items >= 0]

    def sort_by_group() -> tuple[
        CompactIndices, Floats, CompactIndices, CompactIndices, CompactIndices
    ]:
        items = eligibility.list_items()
        priors = eligibility.add_log_weights(snapshot.popularity.sort_scores[0, items], items)
        order = (-priors).argsort()
        codes = _get_group_codes(snapshot, field, items[order])
        return items[order].astype(np.int32), priors[order], codes, *_build_group_links(codes)

    groups = eligibility.get_derived(("groups", field), sort_by_group)
    output = np.full(2 * query.k + 1 + len(query.pins), -1)
    _select_group_leaders(*groups, _get_served_groups(snapshot, query), inputs.allowed, row, output)
    return output[output >= 0]


def list_unknown_candidates(
    snapshot: RankingSnapshot, query: Query, default_seen: SeenMode
) -> tuple[list[str], ItemKeys]:
    """Return the ids and keys of the `query.candidates` that are unknown but pass the rules."""
    item_ids = list(dict.fromkeys(query.candidates or ()))
    keys = hash_item_ids(item_ids)
    items = snapshot.item_table.find_indices(keys)
    is_unknown = (items < 0) | ~snapshot.popularity.are_offered(items)
    if not is_unknown.any() or any(
        rule.operator != "!=" for rule in RuleSet.from_query(query).filters
    ):
        return [], keys[:0]
    is_unknown &= snapshot.item_table.item_index.find_flags(keys) == 0  # else it was deleted
    is_unknown &= ~np.isin(keys, np.fromiter(_get_excluded_keys(query), np.uint64))
    history, seen = query.history, query.get_seen_mode(default_seen)
    if seen == "purchased":
        is_unknown &= np.isin(keys, history.items[history.roles == EventRole.PURCHASE])
    elif seen != "include":
        is_unknown &= np.isin(keys, history.items) == (seen == "only")
    return [item_ids[index] for index in np.flatnonzero(is_unknown).tolist()], keys[is_unknown]


def _get_excluded_keys(query: Query) -> set[int]:
    context_keys = hash_item_ids(query.context_item_ids)
    return {
        *np.concatenate(
            [query.history.disliked, query.exclude, query.served, context_keys]
        ).tolist()
    }


def _get_group_codes(snapshot: RankingSnapshot, field: str, items: Indices) -> CompactIndices:
    """Return equal codes for equal values of `field`, and -1 for none."""
    read_rows = partial(snapshot.item_table.item_index.fields.compute_group_codes, field)
    return snapshot.item_table.read_catalogue(read_rows, items, -1)


def _get_served_groups(snapshot: RankingSnapshot, query: Query) -> CompactIndices:
    if not query.distinct or not len(query.served):
        return np.empty(0, np.int32)
    items = snapshot.item_table.find_indices(query.served)
    codes = _get_group_codes(snapshot, query.distinct, items[items >= 0])
    return codes[codes >= 0]


@kernel
def _build_group_links(codes: CompactIndices) -> tuple[CompactIndices, CompactIndices]:
    """Return each group's first position, and each position's successor in its group, or -1.

    A code of -1 is a group of its own.
    """
    code_count = 0
    for code in codes:
        code_count = max(code_count, code + 1)
    last_positions, successors = np.full(code_count, -1), np.full(len(codes), -1, np.int32)
    first_positions, group_count = np.empty(len(codes), np.int32), 0
    for position, code in enumerate(codes):
        if code >= 0 and last_positions[code] >= 0:
            successors[last_positions[code]] = position
        else:
            first_positions[group_count] = position
            group_count += 1
        if code >= 0:
            last_positions[code] = position
    return first_positions[:group_count].copy(), successors


@kernel
def _select_group_leaders(
    items: CompactIndices,
    priors: Floats,
    codes: CompactIndices,
    first_positions: CompactIndices,
    successors: CompactIndices,
    used_codes: CompactIndices,
    allowed: AllowedItems,
    row: int,
    output: Indices,
) -> None:
    """`items`, `priors` and `codes` are in descending order of prior."""
    heap = np.full(len(output), -np.inf, np.float32)
    for position in first_positions:
        if priors[position] <= heap[0]:
            break
        if codes[position] not in used_codes:
            while position >= 0 and not is_allowed(allowed, row, int(items[position])):
                position = successors[position]
            if position >= 0 and priors[position] > heap[0]:
                push_heap(int(items[position]), priors[position], output, heap)


def _apply_diversity(
    snapshot: RankingSnapshot,
    inputs: SignalInput,
    query: Query,
    items: Indices,
    scores: Floats,
    order: Indices,
    reserved_indices: list[int],
) -> Indices:
    """Reorder by maximal marginal relevance, with the higher of embedding and text similarity."""
    pool = order[: query.k + _DIVERSITY_EXTRA_CANDIDATES]
    served_items = snapshot.item_table.find_indices(query.served[-_DIVERSITY_LOOKBACK:])
    all_items = np.concatenate(
        [items[pool], items[reserved_indices], served_items[served_items >= 0]]
    )
    table, token_numbers = snapshot.content.table, inputs.workspace.token_numbers
    similarities = compute_text_cosines(table, all_items, all_items[None], token_numbers)
    if snapshot.embedding:
        directions = snapshot.embedding.compute_directions(all_items)
        np.maximum(similarities, directions @ directions.T, out=similarities)
    penalty = _DIVERSITY_PENALTY * query.diversity / (1.05 - query.diversity)
    return np.concatenate(
        [pool[_compute_greedy_order(scores[pool], similarities, penalty)], order[len(pool) :]]
    )


@kernel
def _compute_greedy_order(scores: Floats, similarities: Floats, penalty: float) -> Indices:
    """The rows of `similarities` from `len(scores)` on are items that are already listed."""
    count = len(scores)
    order, max_similarities = np.empty(count, np.intp), np.zeros(count, np.float32)
    for listed in range(count, len(similarities)):
        for index in range(count):
            max_similarities[index] = max(max_similarities[index], similarities[listed, index])
    for position in range(count):
        best, best_score = 0, -np.inf
        for index in range(count):
            if scores[index] - penalty * max_similarities[index] > best_score:
                best, best_score = index, scores[index] - penalty * max_similarities[index]
        order[position] = best
        for index in range(count):
            max_similarities[index] = max(max_similarities[index], similarities[best, index])
        max_similarities[best] = np.inf
    return order
