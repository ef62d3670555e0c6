"""Gives each import, identified by a digest of its files, a small id to store with its events."""

from nextitem.service.storage.redis.client import RedisClient

_COUNTER_FIELD = ""  # no digest is empty


class ImportRegistry:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._key = client.keys.imports

    async def register(self, digest: str) -> int:
        """Return the id of the import, which is the same until `remove` is called."""
        while (import_id := await self.get_id(digest)) is None:
            next_id = await self._client.call("HINCRBY", self._key, _COUNTER_FIELD, 1)
            await self._client.write([("HSETNX", self._key, digest, next_id)])
        return import_id

    async def get_id(self, digest: str) -> int | None:
        import_id = await self._client.call("HGET", self._key, digest)
        return None if import_id is None else int(import_id)

    async def remove(self, digest: str) -> None:
        await self._client.call("HDEL", self._key, digest)
