"""Shelves in Redis: one hash from name to JSON, and a revision that changes with it."""

import secrets
from enum import Enum

from nextitem.service.storage.redis.client import RedisClient, build_eval_command, load_script

PUT_SHELF = load_script("put_shelf")

MAX_SHELVES = 200


class ShelfWriteStatus(Enum):
    OK = b"ok"
    CONFLICT = b"conflict"  # the stored JSON is not the expected one
    FULL = b"full"  # MAX_SHELVES other shelves exist


class ShelfStore:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._table_key = f"{client.keys.prefix}:{{shelves}}:table"
        self._revision_key = f"{client.keys.prefix}:{{shelves}}:revision"

    async def get_revision(self) -> bytes | None:
        revision: bytes | None = await self._client.call("GET", self._revision_key)
        return revision

    async def get_all(self) -> dict[str, bytes]:
        pairs = await self._client.call("HGETALL", self._table_key)
        return dict(zip(map(bytes.decode, pairs[::2]), pairs[1::2], strict=True))

    async def put_shelf(
        self, name: str, serialized: bytes, expected: bytes | None = None
    ) -> ShelfWriteStatus:
        """Store a shelf atomically.

        Args:
            name: The shelf's name.
            serialized: Its JSON. An empty value deletes the shelf.
            expected: If not None, the JSON that must be stored now. Empty means no shelf.
        """
        arguments: list[str | bytes | int] = [name, serialized, secrets.token_hex(8), MAX_SHELVES]
        if expected is not None:
            arguments.append(expected)
        command = build_eval_command(PUT_SHELF, [self._table_key, self._revision_key], *arguments)
        [status] = await self._client.write([command])
        return ShelfWriteStatus(status)
