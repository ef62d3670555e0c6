"""Batches for the Cloze task. Sequences are packed into full windows, so there is no padding."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nextitem.model.arrays import Indices
from nextitem.training.dataset import EndOffsets
from nextitem.training.hyperparameters import Hyperparameters


class EventSpans(NamedTuple):
    """Ranges of event indices to train on, each within one user's history."""

    starts: EndOffsets
    ends: EndOffsets
    newest_starts: EndOffsets  # events from here on are masked first, at `newest_mask_rate`


class MaskedBatch(NamedTuple):
    """`TransformerEncoder.forward` describes the last three fields."""

    events: Indices  # [B, L], indices into the event log
    sequence_ids: Indices  # [B, L]
    masked_positions: Indices  # [B, M]
    segment_ids: Indices  # [B, L]


def generate_batches(
    spans: EventSpans, hyperparameters: Hyperparameters, rng: np.random.Generator
) -> Iterator[MaskedBatch]:
    """Iterate over `spans` endlessly, reshuffling them for each epoch."""
    has_transition = spans.ends - spans.starts >= 2
    starts, ends, newest_starts = (offsets[has_transition] for offsets in spans)
    lengths, window = ends - starts, hyperparameters.config.window
    event_count = int(lengths.sum())
    batch_size = max(1, min(hyperparameters.positions_per_batch, max(event_count, 512)) // window)
    copy_count = -(-4 * batch_size * window // event_count)  # a small log is repeated
    while True:
        order = np.concatenate([rng.permutation(len(ends)) for _ in range(copy_count)])
        packed_ends = lengths[order].cumsum()
        shift = rng.integers(window)  # so that even a single history gets new window boundaries
        window_starts = shift + window * rng.permutation((packed_ends[-1] - shift) // window)
        batch_count = len(window_starts) // batch_size
        for batch_starts in window_starts[: batch_count * batch_size].reshape(-1, batch_size):
            packed_indices = batch_starts[:, None] + np.arange(window)
            sequence_ids = packed_ends.searchsorted(packed_indices, "right")
            events = ends[order[sequence_ids]] - (packed_ends[sequence_ids] - packed_indices)
            is_newest = events >= newest_starts[order[sequence_ids]]
            masks = _sample_masks(sequence_ids, is_newest, hyperparameters, rng)
            yield MaskedBatch(events, sequence_ids, *masks)


def _sample_masks(
    sequence_ids: Indices,
    is_newest: np.ndarray,
    hyperparameters: Hyperparameters,
    rng: np.random.Generator,
) -> tuple[Indices, Indices]:
    """Return the masked positions [B, M] and the segment ids [B, L]."""
    shape, window = sequence_ids.shape, hyperparameters.config.window
    mask_count = min(max(1, round(hyperparameters.mask_rate * window)), window - 1)
    sort_keys = rng.random(shape)  # the positions with the lowest keys are masked
    sort_keys -= is_newest & (rng.random(shape) < hyperparameters.newest_mask_rate)
    if hyperparameters.causal_mask_rate:  # a causal mask on a first item would have no context
        sort_keys += 2 * (np.diff(sequence_ids, prepend=-1) > 0)
    masked_positions = sort_keys.argpartition(mask_count, axis=1)[:, :mask_count]

    # In serving nothing follows [MASK], so most masks end their attention segment.
    is_causal = rng.random(masked_positions.shape) < hyperparameters.causal_mask_rate
    ends_segment = np.zeros(shape, np.intp)
    np.put_along_axis(ends_segment, masked_positions, is_causal, axis=1)
    return masked_positions, ends_segment.cumsum(axis=1) - ends_segment
