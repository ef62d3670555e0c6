"""Stateless pagination: a cursor encodes the keys of the items served so far.

The next page ranks the remaining items, so it has no duplicates under any model or replica.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from zlib import crc32

from nextitem.service.problems import build_validation_error

MAX_PAGINATION_DEPTH = 500  # a cursor of this many keys fits the 8 KB URL limit of proxies
MAX_CANDIDATES = 1_000  # their cursor is sent in a body, so pagination can reach all of them
_KEY_BYTES = 8
_CHECKSUM_BYTES = 4
MAX_CURSOR_LENGTH = 4 * (MAX_CANDIDATES * _KEY_BYTES + _CHECKSUM_BYTES + 2) // 3


def encode_cursor(keys: bytes, max_depth: int) -> str | None:
    """Return the cursor for the concatenated item `keys`, or None beyond `max_depth` items."""
    if len(keys) > max_depth * _KEY_BYTES:
        return None
    return urlsafe_b64encode(keys + crc32(keys).to_bytes(_CHECKSUM_BYTES)).rstrip(b"=").decode()


def decode_cursor(cursor: str) -> bytes:
    """Return the concatenated item keys. Raises a 422 error if `cursor` is malformed."""
    try:
        payload = urlsafe_b64decode(cursor + "==")
    except ValueError:
        payload = b""
    keys, checksum = payload[:-_CHECKSUM_BYTES], payload[-_CHECKSUM_BYTES:]
    if not keys or len(keys) % _KEY_BYTES or crc32(keys).to_bytes(_CHECKSUM_BYTES) != checksum:
        raise build_validation_error(
            "cursor", "Give the cursor of the previous page unchanged, or leave it out"
        )
    return keys
