"""Maps hashed item ids to row indices."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextitem.model.arrays import Indices
from nextitem.model.data.histories import ItemKeys
from nextitem.model.jit import kernel

HashTable = NDArray[np.int32]


class KeyIndex(NamedTuple):
    """A hash table with linear probing. An extended index may share its table with this one."""

    keys: ItemKeys = np.empty(0, np.uint64)
    table: HashTable = np.full(1, -1, np.int32)

    def add_keys(self, keys: ItemKeys) -> KeyIndex:
        """Return an index with `keys` appended. They must be distinct and absent."""
        return self.extend_to(np.concatenate([self.keys, keys]))

    def extend_to(self, all_keys: ItemKeys) -> KeyIndex:
        """Return an index of `all_keys`, which start with `self.keys` and are not copied."""
        table, start = self.table, len(self.keys)
        if 3 * len(all_keys) >= 2 * len(table):
            table, start = np.full(2 << len(all_keys).bit_length(), -1, np.int32), 0
        _insert_keys(all_keys, table, start)
        return KeyIndex(all_keys, table)

    def find_indices(self, keys: ItemKeys) -> Indices:
        """Return the index of each of `keys`, or -1 if it is absent."""
        return _find_indices(self.keys, self.table, np.require(keys, requirements=["C", "W", "A"]))


@kernel
def _insert_keys(keys: ItemKeys, table: HashTable, start: int) -> None:
    for index in range(start, len(keys)):
        slot = np.int64(keys[index]) & (len(table) - 1)
        while table[slot] >= 0:
            slot = (slot + 1) & (len(table) - 1)
        table[slot] = index


@kernel
def _find_indices(keys: ItemKeys, table: HashTable, query_keys: ItemKeys) -> Indices:
    indices = np.full(len(query_keys), -1)
    for query_index, key in enumerate(query_keys):
        slot = np.int64(key) & (len(table) - 1)
        while 0 <= table[slot] < len(keys):
            if keys[table[slot]] == key:
                indices[query_index] = table[slot]
                break
            slot = (slot + 1) & (len(table) - 1)
    return indices
