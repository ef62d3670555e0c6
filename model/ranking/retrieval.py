"""Retrieval: the union of each signal's candidates, and of those that a query names."""

from collections.abc import Sequence

import numpy as np

from nextitem.model.arrays import CompactIndices, Indices
from nextitem.model.jit import kernel
from nextitem.model.ranking.batch import Candidates, Workspace
from nextitem.model.signals.interface import Signal, SignalInput

_ITEMS_PER_SCALE = 16


def get_candidate_scale(k: int) -> int:
    """Return the factor of each signal's candidate count, for a list of `k` items."""
    return k // _ITEMS_PER_SCALE + 1


def retrieve_by_source(
    signals: Sequence[Signal], inputs: SignalInput, scale: int
) -> dict[str, Indices]:
    """Return [queries, count] for each signal that applies, by its source name."""
    return {
        signal.source_name: items
        for signal in signals
        if (items := signal.retrieve_candidates(inputs, scale)) is not None
    }


def pad_rows(rows: Sequence[Indices]) -> Indices:
    """Return [rows, longest], padded with -1."""
    padded = np.full((len(rows), max(map(len, rows))), -1)
    for padded_row, row in zip(padded, rows, strict=True):
        padded_row[: len(row)] = row
    return padded


def merge_candidates(blocks: Sequence[Indices], workspace: Workspace) -> Candidates:
    """Return each query's distinct items in `blocks`, which are [queries, n] padded with -1."""
    return Candidates(
        *_remove_duplicates(np.concatenate(blocks, axis=1), workspace.candidate_numbers)
    )


@kernel
def _remove_duplicates(padded_items: Indices, is_taken: CompactIndices) -> tuple[Indices, Indices]:
    offsets = np.zeros(len(padded_items) + 1, np.intp)
    items, count = np.empty(padded_items.size, np.intp), 0
    for row in range(len(padded_items)):
        for item in padded_items[row]:
            if item >= 0 and not is_taken[item]:
                is_taken[item], items[count] = 1, item
                count += 1
        offsets[row + 1] = count
        for item in items[offsets[row] : count]:
            is_taken[item] = 0
    return offsets, items[:count]
