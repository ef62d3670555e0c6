"""The trained item embeddings, and the token vocabulary that predicts those of cold-start items."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextitem.model.arrays import Floats, Indices
from nextitem.model.data.histories import ItemKeys, hash_item_ids
from nextitem.model.data.items import Item
from nextitem.model.data.tokens import tokenize_item


def get_vocabulary_dtype(hidden_size: int) -> np.dtype[np.void]:
    """A hashed token, its IDF, and its regression coefficients for the embedding and the bias."""
    return np.dtype([("token_id", "<i8"), ("idf", "<f4"), ("coefficients", "<f4", hidden_size + 1)])


class ItemTokens(NamedTuple):
    """Item i has the hashed tokens `token_ids[offsets[i] : offsets[i + 1]]`."""

    offsets: Indices
    token_ids: Indices

    @classmethod
    def from_items(cls, items: Sequence[Item]) -> ItemTokens:
        token_lists = list(map(tokenize_item, items))
        token_ids = np.fromiter(chain.from_iterable(token_lists), np.intp)
        return cls(np.cumsum([0, *map(len, token_lists)]), token_ids)

    def compute_tf_idf(self, vocabulary: NDArray[np.void]) -> tuple[Indices, Floats]:
        """Each token's row in the sorted `vocabulary`, and its weight: 0 if it has no row."""
        token_ids, idf = np.ascontiguousarray(vocabulary["token_id"]), vocabulary["idf"]
        rows = token_ids.searchsorted(self.token_ids).clip(max=len(token_ids) - 1)
        is_known = token_ids[rows] == self.token_ids
        # Unknown tokens enter the norm at the highest IDF, which shrinks the known ones' weights.
        weights = np.where(is_known, idf[rows], idf.max())
        item_indices = np.arange(len(self.offsets) - 1).repeat(np.diff(self.offsets))
        norms = np.sqrt(np.bincount(item_indices, weights**2))
        return rows, (is_known * weights / norms[item_indices]).astype(np.float32)


@dataclass(frozen=True)
class ItemEmbeddings:
    """An item's plain score is `user embedding @ vector + bias + popularity`."""

    item_ids: Sequence[str]
    vectors: Floats  # [items, hidden size]
    bias: Floats  # [items]
    popularity: Floats  # [items]: log share of recent users, at the end of training
    user_counts: Floats  # [items]
    vocabulary: NDArray[np.void] | None = None  # [tokens], if training had a catalogue

    @cached_property
    def item_keys(self) -> ItemKeys:
        return hash_item_ids(self.item_ids)

    @cached_property
    def mean_embedding(self) -> Floats:
        """[hidden size + 1]: the mean vector, then the mean bias."""
        return np.append(self.vectors.mean(0, np.float64), self.bias.mean()).astype(np.float32)
