"""Attribute values as fixed-width byte keys, which compare as the values do.

The first byte of a key is its value type, so each type occupies one range in sorted order.
"""

import math
import re
import struct
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from nextitem.model.arrays import Floats
from nextitem.model.data.amounts import parse_amount

NUMBER, DATE, TEXT = b"n", b"d", b"t"
TYPE_NAMES = {NUMBER: "number", DATE: "date", TEXT: "text"}

TEXT_PREFIX_BYTES = 16  # of a text that its key holds; a longer text is followed by its hash
KEY_DTYPE = np.dtype(f"S{1 + TEXT_PREFIX_BYTES + 8}")

_NUMBER_KEY_DTYPE = np.dtype([("type", "S1"), ("bits", ">u8"), ("remainder", "V16")])
_NUMBER_KEY = struct.Struct(">cQQ")
_DOUBLE = struct.Struct(">d")
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d.{0,20})?", re.ASCII)
_MIN_DATETIME = datetime.min.replace(tzinfo=UTC)


def encode_value(value: str | float) -> bytes:
    """Return the key of `value`. It is empty for blank text and NaN, which count as no value."""
    if not isinstance(value, str):
        return encode_text(str(value)) if isinstance(value, bool) else _encode_number(value)
    value = value.strip()
    if (number := parse_amount(value)) is not None:
        return _encode_number(number)
    if _DATE_PATTERN.fullmatch(value):
        with suppress(ValueError):
            return _encode_date(datetime.fromisoformat(value))
    return encode_text(value)


def encode_text(text: str) -> bytes:
    """Return the case-insensitive key of `text`, without reading it as a number or a date."""
    folded = unicodedata.normalize("NFC", text.strip().casefold()).encode(errors="surrogatepass")
    if len(folded) > TEXT_PREFIX_BYTES:
        return TEXT + folded[:TEXT_PREFIX_BYTES] + blake2b(folded, digest_size=8).digest()
    return folded and TEXT + folded


def decode_numbers(keys: NDArray[np.bytes_]) -> Floats:
    """Return the number in each of `keys`, or NaN for a key of another type."""
    fields = keys.view(_NUMBER_KEY_DTYPE)
    bits = fields["bits"].astype(np.uint64)
    numbers = np.where(bits >> 63, bits ^ 2**63, ~bits).view(np.float64)
    limit = np.finfo(np.float32).max
    return np.where(fields["type"] == NUMBER, numbers, np.nan).clip(-limit, limit).astype("f4")


def _encode_number(number: float) -> bytes:
    if isinstance(number, int) and number.bit_length() > 110:
        return encode_text(str(number))
    if math.isnan(number):
        return b""
    rounded = number + 0.0  # also turns -0.0 into 0.0
    bits = int.from_bytes(_DOUBLE.pack(rounded)) ^ (2**64 - 1 if rounded < 0 else 2**63)
    # The rounding error distinguishes long numeric ids that round to the same double.
    remainder = number - int(rounded) if isinstance(number, int) else 0
    return _NUMBER_KEY.pack(NUMBER, bits, remainder + 2**63)


def _encode_date(timestamp: datetime) -> bytes:
    elapsed = (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)) - _MIN_DATETIME
    return DATE + ((elapsed + timedelta(days=1)) // timedelta(microseconds=1)).to_bytes(8)
