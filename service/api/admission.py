"""Admission control: bounds the memory of in-flight requests, and reads their bodies.

A request reserves 128 KiB plus its body size, out of `max_pending` times 128 KiB. An untrusted
request, which is one without the API key or the admin key, may use only the first half of that.
Its upload is cancelled if another request needs the capacity.
"""

import asyncio
import zlib
from codecs import BOM_UTF8
from gzip import GzipFile
from io import BytesIO

from starlette.types import Receive

from nextitem.service.api.authentication import Headers
from nextitem.service.problems import ProblemError, build_overload_error, build_validation_error

MAX_BODY_BYTES = 16 * 2**20  # both compressed and decompressed
MAX_BROWSER_BODY_BYTES = 2**20  # with the write key or a token; browser SDKs send at most 512 KiB
MAX_JSON_VALUES = 500_000  # a parsed value takes about 100 bytes, however short its text
_BASE_RESERVATION_BYTES = 128 * 2**10


class MemoryReservation:
    __slots__ = ("is_trusted", "size")

    def __init__(self, is_trusted: bool) -> None:
        self.is_trusted = is_trusted
        self.size = _BASE_RESERVATION_BYTES


class AdmissionController:
    def __init__(self, max_pending: int) -> None:
        self._reserved_bytes = 0
        capacity = max_pending * _BASE_RESERVATION_BYTES
        self._capacity_by_trust = {True: capacity, False: capacity // 2}
        self._gzip_lock_by_trust = {True: asyncio.Lock(), False: asyncio.Lock()}
        self._untrusted_uploads: dict[MemoryReservation, asyncio.Timeout] = {}  # oldest first

    def reserve(self, is_trusted: bool) -> MemoryReservation:
        """Admit a request or raise a 503 error. The caller must `release` the result."""
        capacity = self._capacity_by_trust[is_trusted]
        if self._reserved_bytes >= capacity and not self._evict_uploads(capacity):
            raise build_overload_error()
        self._reserved_bytes += _BASE_RESERVATION_BYTES
        return MemoryReservation(is_trusted)

    def release(self, reservation: MemoryReservation) -> None:
        self._reserved_bytes -= reservation.size
        reservation.size = 0

    async def read_body(
        self, reservation: MemoryReservation, headers: Headers, receive: Receive, max_bytes: int
    ) -> bytes:
        """Return the decompressed body, and add its size to `reservation`.

        Raises:
            ProblemError: 413 beyond `max_bytes` or `MAX_JSON_VALUES`, 415 for an encoding other
                than gzip, 422 for corrupt gzip, and 503 if the upload was cancelled.
        """
        check_body_size(int(headers.get(b"content-length", 0)), max_bytes)
        encoding = headers.get(b"content-encoding", b"").lower()
        if encoding not in (b"", b"identity", b"gzip", b"x-gzip"):
            raise ProblemError(415, "Content-Encoding: Send the body uncompressed, or as gzip.")
        if reservation.is_trusted:
            body = await self._receive_body(reservation, receive, max_bytes)
        else:
            body = await self._receive_untrusted_body(reservation, receive, max_bytes)
        if encoding.endswith(b"gzip"):
            body = await self._decompress_body(reservation, body, max_bytes)
        if len(body) > MAX_JSON_VALUES and _exceeds_value_limit(body):
            raise _build_size_error(f"{MAX_JSON_VALUES} JSON values")
        return body.removeprefix(BOM_UTF8)

    async def _receive_body(
        self, reservation: MemoryReservation, receive: Receive, max_bytes: int
    ) -> bytes:
        chunks, body_bytes = [], 0
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":  # truncated JSON Lines could still parse
                raise ProblemError(400, "body: The connection closed before the end of the body.")
            chunks.append(chunk := message["body"])
            check_body_size(body_bytes := body_bytes + len(chunk), max_bytes)
            self._extend_reservation(reservation, len(chunk))
            if not message["more_body"]:
                return b"".join(chunks)
            self._evict_uploads(self._capacity_by_trust[False], spared=reservation)

    async def _receive_untrusted_body(
        self, reservation: MemoryReservation, receive: Receive, max_bytes: int
    ) -> bytes:
        try:
            async with asyncio.timeout(None) as self._untrusted_uploads[reservation]:
                return await self._receive_body(reservation, receive, max_bytes)
        except TimeoutError:
            raise build_overload_error() from None
        finally:
            self._untrusted_uploads.pop(reservation, None)

    def _evict_uploads(self, capacity: int, spared: MemoryReservation | None = None) -> bool:
        """Cancel untrusted uploads, oldest first, and return whether usage is below `capacity`."""
        while self._reserved_bytes >= capacity:
            reservation = next((r for r in self._untrusted_uploads if r is not spared), None)
            if reservation is None:
                return False
            self._untrusted_uploads.pop(reservation).reschedule(0)
            self.release(reservation)
        return True

    async def _decompress_body(
        self, reservation: MemoryReservation, compressed: bytes, max_bytes: int
    ) -> bytes:
        # One at a time, or many small bodies could expand beyond the capacity together.
        async with self._gzip_lock_by_trust[reservation.is_trusted]:
            capacity = self._capacity_by_trust[reservation.is_trusted]
            if not self._evict_uploads(capacity + reservation.size):
                raise build_overload_error()
            try:
                reader = GzipFile(fileobj=BytesIO(compressed))
                body = await asyncio.to_thread(reader.read, max_bytes + 1)
            except OSError, EOFError, zlib.error:
                raise build_validation_error(
                    "body", "Content-Encoding is gzip, but the body is not valid gzip"
                ) from None
            self._extend_reservation(reservation, len(body))
        check_body_size(len(body), max_bytes)
        return body

    def _extend_reservation(self, reservation: MemoryReservation, byte_count: int) -> None:
        reservation.size += byte_count
        self._reserved_bytes += byte_count


def check_body_size(body_bytes: int, max_bytes: int) -> None:
    if body_bytes > max_bytes:
        raise _build_size_error(f"{max_bytes} bytes")


def _exceeds_value_limit(body: bytes) -> bool:
    """Count the commas and opening brackets outside strings, without parsing `body`."""
    if _count_separators(body) <= MAX_JSON_VALUES:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_JSON_VALUES:  # a key and its value have at most four quotes
        return True
    return _count_separators(b"".join(unescaped.split(b'"')[::2])) > MAX_JSON_VALUES


def _count_separators(text: bytes) -> int:
    return sum(map(text.count, b",[{"))


def _build_size_error(limit: str) -> ProblemError:
    return ProblemError(413, f"body: At most {limit} fit in a request. Send smaller batches.")
