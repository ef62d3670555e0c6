"""Runs the exported network on ONNX Runtime, to encode histories as user embeddings."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from nextitem.model.arrays import Floats, Indices
from nextitem.model.bert4rec.context import ContextIds, compute_context_ids
from nextitem.model.bert4rec.embeddings import ItemEmbeddings
from nextitem.model.data.roles import EventRoles
from nextitem.model.jit import kernel
from nextitem.times import Times

ONNX_FILE = "model.onnx"

Integers = NDArray[np.int64]

_MAX_PADDING_PER_BATCH = 48  # positions; they cost as much as the overhead of one more batch
_MAX_POSITIONS_PER_BATCH = 256  # so that the activations stay in the CPU cache


class Encoder(Protocol):
    def encode(self, offsets: Integers, items: Integers, times: Times, roles: EventRoles) -> Floats:
        """Encode concatenated histories, each oldest first and shorter than the window.

        Args:
            offsets: [histories + 1]. History h has the events `offsets[h]:offsets[h + 1]`.
            items: [events], rows of the item embeddings.
            times: [events], in microseconds.
            roles: [events].

        Returns:
            [histories, hidden size]: the hidden state of an appended [MASK], or zeros for an empty
            history.
        """


class OnnxEncoder:
    def __init__(self, bundle_directory: Path, embeddings: ItemEmbeddings) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # one worker per core
        options.enable_mem_pattern = False  # it would cache an allocation plan per input shape
        # The graph shares the memory of `embeddings.vectors`.
        self._embeddings = onnxruntime.OrtValue.ortvalue_from_numpy(embeddings.vectors)
        options.add_initializer("embeddings", self._embeddings)
        self._session = onnxruntime.InferenceSession(
            bundle_directory / ONNX_FILE, options, ["CPUExecutionProvider"]
        )
        self._has_context_input = len(self._session.get_inputs()) > 1
        self._hidden_size = embeddings.vectors.shape[1]

    def encode(self, offsets: Integers, items: Integers, times: Times, roles: EventRoles) -> Floats:
        context_ids = compute_context_ids(offsets, times, roles)
        return encode_in_batches(self._run_session, self._hidden_size, offsets, items, context_ids)

    def _run_session(self, items: Integers, context_ids: Integers) -> Floats:
        inputs = {"items": items}
        if self._has_context_input:
            inputs["contexts"] = context_ids
        vectors: Floats = self._session.run(["vectors"], inputs)[0]
        return vectors


def encode_in_batches(
    run_network: Callable[[Integers, Integers], Floats],
    hidden_size: int,
    offsets: Integers,
    items: Integers,
    context_ids: ContextIds,
) -> Floats:
    """Batch histories of similar length, to minimize padding."""
    vectors = np.zeros((len(offsets) - 1, hidden_size), np.float32)
    order, start = _sort_by_length(offsets), 0
    while start < len(order):
        rows, batch_items, batch_contexts = _pad_batch(order[start:], offsets, items, context_ids)
        vectors[rows] = run_network(batch_items, batch_contexts)
        start += len(rows)
    return vectors


@kernel
def _sort_by_length(offsets: Integers) -> Indices:
    """The indices of the non-empty histories, longest first."""
    lengths = offsets[1:] - offsets[:-1]
    return np.argsort(-lengths)[: np.count_nonzero(lengths)]


@kernel
def _pad_batch(
    order: Indices, offsets: Integers, items: Integers, context_ids: ContextIds
) -> tuple[Indices, Integers, Integers]:
    """The prefix of `order` that forms one batch, and its left-padded items and context ids."""
    max_length = offsets[order[0] + 1] - offsets[order[0]]
    batch_size, padding = 1, 0
    while batch_size < len(order) and batch_size * max_length < _MAX_POSITIONS_PER_BATCH:
        padding += max_length - (offsets[order[batch_size] + 1] - offsets[order[batch_size]])
        if padding > _MAX_PADDING_PER_BATCH:
            break
        batch_size += 1
    batch_items = np.full((batch_size, max_length), -1, np.int64)
    batch_contexts = np.zeros((batch_size, max_length), np.int64)
    for row in range(batch_size):
        end = offsets[order[row] + 1]
        for event in range(offsets[order[row]], end):
            batch_items[row, event - end] = items[event]
            batch_contexts[row, event - end] = context_ids[event]
    return order[:batch_size], batch_items, batch_contexts
