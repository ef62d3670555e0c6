"""Exhaustive embedding search over int8 codes, for a model of moderate size.

Reading the float32 table takes longer than the arithmetic, and evicts everything else from the
processor's cache. The codes are a quarter of its size. Candidates are then scored exactly.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextitem.model.arrays import Floats, Indices, Mask
from nextitem.model.jit import kernel
from nextitem.model.ranking.batch import AllowedItems, get_overrides, is_allowed, push_heap

_TILE_SIZE = 128  # items, whose sums stay in the L1 cache
_STEP_SIZE = 8  # dimensions; a fixed count lets the compiler unroll them and use SIMD across items
_GROUPS_PER_RESULT = 4
_MINUS_INFINITY = np.float32(-np.inf)


def quantize_vectors(vectors: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Return `codes` and `scales`, such that `codes * scales[:, None]` approximates `vectors`."""
    scales = abs(vectors).max(axis=1, initial=1e-30) / np.float32(127)
    return (vectors / scales[:, None]).round().astype(np.int8), scales


class QuantizedFlatIndex(NamedTuple):
    codes: NDArray[np.int8]  # [tiles, steps, _STEP_SIZE * _TILE_SIZE], padded with zeros
    scales: Floats  # [items]

    @classmethod
    def from_vectors(cls, vectors: Floats) -> QuantizedFlatIndex:
        codes, scales = quantize_vectors(vectors)
        codes = np.pad(codes, ((0, -len(codes) % _TILE_SIZE), (0, -codes.shape[1] % _STEP_SIZE)))
        tiles = codes.reshape(-1, _TILE_SIZE, codes.shape[1]).transpose(0, 2, 1)
        return cls(tiles.reshape(len(tiles), -1, _STEP_SIZE * _TILE_SIZE), scales)

    def compute_scores(self, queries: Floats) -> Floats:
        """Return [queries, items], which approximates `queries @ vectors.T`."""
        return _compute_scores(queries, *self)


@kernel
def _compute_scores(queries: Floats, codes: NDArray[np.int8], scales: Floats) -> Floats:
    """Queries are processed in pairs, which share each code that is read."""
    query_count, (tile_count, step_count, _) = len(queries), codes.shape
    weights = np.zeros((query_count + query_count % 2, step_count * _STEP_SIZE), np.float32)
    for row in range(query_count):
        for dimension in range(queries.shape[1]):
            weights[row, dimension] = queries[row, dimension]
    scores = np.empty((query_count, len(scales)), np.float32)
    sums = np.empty(2 * _TILE_SIZE, np.float32)
    for tile in range(tile_count):
        start = tile * _TILE_SIZE
        tile_scales = scales[start : start + _TILE_SIZE]
        for row in range(0, query_count, 2):
            for item in range(2 * _TILE_SIZE):
                sums[item] = 0
            for step in range(step_count):
                for item in range(_TILE_SIZE):
                    first_sum, second_sum = sums[item], sums[_TILE_SIZE + item]
                    for offset in range(_STEP_SIZE):
                        code = np.float32(codes[tile, step, offset * _TILE_SIZE + item])
                        first_sum += weights[row, step * _STEP_SIZE + offset] * code
                        second_sum += weights[row + 1, step * _STEP_SIZE + offset] * code
                    sums[item], sums[_TILE_SIZE + item] = first_sum, second_sum
            for member in range(min(2, query_count - row)):
                tile_scores = scores[row + member, start : start + _TILE_SIZE]
                for item in range(len(tile_scores)):
                    tile_scores[item] = sums[member * _TILE_SIZE + item] * tile_scales[item]
    return scores


@kernel
def select_top_scores(
    scores: Floats, priors: Floats, allowed: AllowedItems, is_requested: Mask, output: Indices
) -> None:
    """Fill the requested rows of `output` with the allowed items of highest `scores + priors`.

    `priors` is -inf for an ineligible item. Overwrites `scores` [requested queries, items].
    """
    count, item_count = output.shape[1], scores.shape[1]
    heap = np.empty(count, np.float32)
    group_maxima = np.empty(min(_GROUPS_PER_RESULT * count, item_count), np.float32)
    group_count = len(group_maxima)
    for number, requested_row in enumerate(np.nonzero(is_requested)[0]):
        row = int(requested_row)
        row_scores, selected = scores[number], output[row]
        for item in range(item_count):
            row_scores[item] += priors[item]
        for index in range(count):
            heap[index] = _MINUS_INFINITY
        for override in get_overrides(allowed, row):
            item = override >> 2
            if 0 <= item < item_count:
                if not allowed.is_allowlist[row]:
                    row_scores[item] = _MINUS_INFINITY
                elif row_scores[item] > heap[0] and is_allowed(allowed, row, item):
                    push_heap(item, row_scores[item], selected, heap)
        if allowed.is_allowlist[row]:
            continue

        # Item i is in group i % group_count. The top items score at least the count-th highest
        # group maximum, and with that threshold few others pass through the heap.
        for group in range(group_count):
            group_maxima[group] = _MINUS_INFINITY
        for start in range(0, item_count, group_count):
            block = row_scores[start : start + group_count]
            for group in range(len(block)):
                maximum = group_maxima[group]
                group_maxima[group] = block[group] if block[group] > maximum else maximum
        threshold = _MINUS_INFINITY
        for group in range(group_count):
            if group_maxima[group] > threshold:
                rank = np.int32(0)
                for other_group in range(group_count):
                    rank += np.int32(group_maxima[other_group] >= group_maxima[group])
                threshold = group_maxima[group] if rank >= count else threshold
        for group in range(group_count):
            if group_maxima[group] >= threshold:
                for item in range(group, item_count, group_count):
                    if row_scores[item] >= threshold and row_scores[item] > heap[0]:
                        push_heap(item, row_scores[item], selected, heap)
