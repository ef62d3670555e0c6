"""The flat storage of the item index: arrays with spare rows, packed strings, and one file."""

import mmap
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import orjson
from numpy.typing import NDArray

from nextitem.model.arrays import Indices

NamedArrays = Mapping[str, NDArray[Any]]

_ALIGNMENT_BYTES = 64
_HEADER_SIZE_BYTES = 8


def add_spare_rows(array: NDArray[Any], min_length: int = 0) -> NDArray[Any]:
    """Return a zero-padded copy of `array`, an eighth longer than it or than `min_length`."""
    length = max(len(array), min_length)
    padded = np.zeros((length + length // 8 + 16, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def ensure_capacity(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Return `array` if it has `length` rows, and otherwise a longer copy."""
    return array if length <= len(array) else add_spare_rows(array, length)


def expand_ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> Indices:
    """Return the concatenation of `range(start, start + length)` for each pair."""
    ends = lengths.cumsum()
    indices: Indices = (starts - ends + lengths).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


class PackedStrings(Sequence[str]):
    """UTF-8 strings in one buffer, which is never written. Changed rows are held in a dict."""

    def __init__(self, offsets: NDArray[np.int64], data: NDArray[np.uint8]) -> None:
        self.offsets, self.data = offsets, data
        self.overrides: dict[int, bytes] = {}
        self._offsets, self._data = offsets.data, data.data  # memoryviews index faster than arrays
        self._length = len(offsets) - 1

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> Self:
        encoded = [string.encode() for string in strings]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(offsets, np.frombuffer(b"".join(encoded), np.uint8))

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, name: str) -> Self:
        return cls(arrays[f"{name}.offsets"], arrays[f"{name}.data"])

    def to_arrays(self, name: str) -> NamedArrays:
        """Return the buffers without `overrides`: call `compact` first."""
        return {f"{name}.offsets": self.offsets, f"{name}.data": self.data}

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        rows = range(self._length)[row]
        return self.get_many(rows) if isinstance(rows, range) else self.get_bytes(rows).decode()

    def get_many(self, rows: Iterable[int]) -> list[str]:
        return [self.get_bytes(row).decode() for row in rows]

    def get_bytes(self, row: int) -> bytes:
        if (value := self.overrides.get(row)) is None:
            return self._data[self._offsets[row] : self._offsets[row + 1]].tobytes()
        return value

    def set_bytes(self, row: int, value: bytes) -> None:
        """Replace `row`, or append it if it equals the length."""
        self.overrides[row] = value
        if row == self._length:
            self._length += 1

    def find_candidate_rows(self, substring: bytes, start: int, stop: int) -> list[int]:
        """Return a superset of the rows in `range(start, stop)` that contain `substring`."""
        offsets = self.offsets[start : stop + 1]
        rows = self.overrides.keys() & range(start, stop) if self.overrides else set()
        if len(offsets) > 1:
            # A lookahead, so that a match across two rows cannot hide one that overlaps it.
            pattern = re.escape(substring[:1]) + b"(?=%b)" % re.escape(substring[1:])
            matches = re.finditer(pattern, self._data[offsets[0] : offsets[-1]])
            positions = offsets[0] + np.array([match.start() for match in matches], np.int64)
            rows.update((start + offsets.searchsorted(positions, "right") - 1).tolist())
        return sorted(rows)

    def compact(self, rows: Indices) -> PackedStrings:
        """Return a copy with only `rows`, which are ascending, and with no overrides."""
        is_overridden = np.zeros(self._length, bool)
        is_overridden[list(self.overrides)] = True
        is_overridden = is_overridden[rows]
        lengths = np.zeros(len(rows), np.int64)
        lengths[~is_overridden] = np.diff(self.offsets)[rows[~is_overridden]]
        lengths[is_overridden] = [len(self.overrides[row]) for row in rows[is_overridden].tolist()]
        # Consecutive unchanged rows are copied as one slice.
        is_start = is_overridden.copy()
        is_start[1:] |= is_overridden[:-1] | (np.diff(rows) > 1)
        is_start[:1] = True
        offsets = np.append(0, lengths.cumsum())
        data = bytearray(offsets[-1])
        boundaries = offsets[np.append(np.flatnonzero(is_start), len(rows))].tolist()
        for row, (start, stop) in zip(rows[is_start].tolist(), pairwise(boundaries), strict=True):
            if row in self.overrides:
                data[start:stop] = self.overrides[row]
            else:
                data[start:stop] = self._data[self._offsets[row] :][: stop - start]
        return PackedStrings(offsets, np.frombuffer(data, np.uint8))


def write_array_file(path: Path, arrays: NamedArrays, metadata: Mapping[str, Any]) -> None:
    """Write the size of a JSON header, the header, and each array's aligned bytes."""
    layout, offset = {}, 0
    for name, array in arrays.items():
        layout[name] = array.dtype.str, array.shape, offset
        offset = _align_offset(offset + array.nbytes)
    header = orjson.dumps({"metadata": metadata, "arrays": layout})
    with path.open("wb") as file:
        file.write(len(header).to_bytes(_HEADER_SIZE_BYTES, "little") + header)
        for array in arrays.values():
            file.write(bytes(_align_offset(file.tell()) - file.tell()))
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def map_array_file(path: Path) -> tuple[NamedArrays, dict[str, Any]]:
    """Return the arrays and metadata of `path`. Pages are shared until a process writes to them."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
        header = orjson.loads(file.read(header_size))
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = _align_offset(_HEADER_SIZE_BYTES + header_size)
    arrays: NamedArrays = {
        name: np.ndarray(shape, dtype, buffer, start + offset)
        for name, (dtype, shape, offset) in header["arrays"].items()
    }
    return arrays, header["metadata"]


def _align_offset(offset: int) -> int:
    return offset + -offset % _ALIGNMENT_BYTES
