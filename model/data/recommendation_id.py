"""A recommendation id describes its list, so serving a list stores nothing.

The format is `version:source:groups:shelf:` and then, in base64: the day, a nonce, a checksum of
the user id, the item count, a summary of the items, and a signature over all of those.
"""

import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from functools import lru_cache
from hashlib import blake2b
from hmac import compare_digest
from random import randbytes
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nextitem.limits import MAX_ID_LENGTH
from nextitem.model.data.histories import hash_item_id

VALID_DAYS = 30
EXTERNAL_SOURCE = "external"  # another system chose the items, so they are unknown

_HEADER = struct.Struct("<H5sIH")  # day, nonce, user checksum, item count
_SIGNATURE_BYTES = 6


class ServedList(NamedTuple):
    version: str  # empty with no model
    source: str  # "model", "trending", "holdout" or EXTERNAL_SOURCE
    groups: str  # the user's experiment groups, joined by "+"
    shelf: str  # or the route, such as "/together"
    day: int  # since 1970, in UTC
    nonce: bytes
    user_checksum: int  # 0 for a list that was requested without a user
    item_count: int
    item_summary: bytes

    def contains_item(self, item_id: str) -> bool:
        """Always true for an item of the list, and rarely true for another item."""
        if self.source == EXTERNAL_SOURCE:
            return True
        key, summary, count = hash_item_id(item_id), self.item_summary, self.item_count
        if len(summary) == 2 * count:
            return (key[0], key[1]) in zip(summary[:count], summary[count:], strict=True)
        bits = np.unpackbits(np.frombuffer(summary, np.uint8))
        return bool(bits[_compute_bloom_indices(key, count, len(bits))].all())


def compute_user_checksum(user_id: str) -> int:
    return crc32(user_id.encode()) or 1


def encode_recommendation_id(
    secret: bytes, origin: str, day: int, user_id: str | None, item_keys: bytes
) -> str:
    """Return a new id of at most `MAX_ID_LENGTH` characters.

    Args:
        secret: The signing key that all replicas share.
        origin: `version:source:groups:shelf`.
        day: Today, in days since 1970.
        user_id: The user whose events may name the id, or None for any user.
        item_keys: The items' 8-byte hashes, concatenated.
    """
    item_count = len(item_keys) // 8
    available_bytes = (MAX_ID_LENGTH - len(origin) - 1) * 3 // 4 - _HEADER.size - _SIGNATURE_BYTES
    if 2 * item_count <= available_bytes:
        summary = item_keys[::8] + item_keys[1::8]  # two bytes of each key
    else:
        bits = np.zeros(8 * available_bytes, bool)
        bits[_compute_bloom_indices(item_keys, item_count, len(bits))] = True
        summary = np.packbits(bits).tobytes()
    checksum = 0 if user_id is None else compute_user_checksum(user_id)
    body = _HEADER.pack(day, randbytes(5), checksum, item_count) + summary
    signed = urlsafe_b64encode(body + _compute_signature(secret, origin, body))
    return f"{origin}:{signed.rstrip(b'=').decode()}"


@lru_cache(maxsize=4096)  # each write decodes the ids of a history before and after it
def decode_recommendation_id(secret: bytes, recommendation_id: str) -> ServedList | None:
    """Return None unless `recommendation_id` was signed with `secret`."""
    origin, _, encoded = recommendation_id.rpartition(":")
    try:
        signed = urlsafe_b64decode(encoded + "==")
    except ValueError:
        return None
    body, signature = signed[:-_SIGNATURE_BYTES], signed[-_SIGNATURE_BYTES:]
    if not compare_digest(signature, _compute_signature(secret, origin, body)):
        return None
    version, source, groups, shelf = origin.rsplit(":", 3)
    day, nonce, checksum, item_count = _HEADER.unpack_from(body)
    summary = body[_HEADER.size :]
    return ServedList(version, source, groups, shelf, day, nonce, checksum, item_count, summary)


def _compute_signature(secret: bytes, origin: str, body: bytes) -> bytes:
    message = b"%b%b\xff%b" % (secret, origin.encode(), body)  # UTF-8 never contains 0xff
    return blake2b(message, digest_size=_SIGNATURE_BYTES).digest()


def _compute_bloom_indices(
    item_keys: bytes, item_count: int, bit_count: int
) -> NDArray[np.integer]:
    """A long list's summary is a Bloom filter, whose hashes are the quarters of each key."""
    hash_count = min(4, max(1, round(0.69 * bit_count / item_count)))
    quarters: NDArray[np.uint16] = np.frombuffer(item_keys, "<u2").reshape(-1, 4)
    return quarters[:, :hash_count] % bit_count
