"""A lock in Redis that expires if its holder dies."""

import secrets

from nextitem.service.storage.redis.client import RedisClient, build_eval_command

_ACQUIRE_SCRIPT = b"""#!lua flags=allow-oom
local holder = redis.call("GET", KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
return redis.call("SET", KEYS[1], ARGV[1], "PX", ARGV[2]) and 1"""


class RedisLock:
    def __init__(self, client: RedisClient, key: str) -> None:
        self._client = client
        self._command = build_eval_command(_ACQUIRE_SCRIPT, [key], secrets.token_hex(8))

    async def try_acquire(self, lease_seconds: float) -> bool:
        """Acquire or renew the lock for `lease_seconds`. Return False if another holder has it."""
        return bool(await self._client.call(*self._command, max(1, int(1000 * lease_seconds))))

    async def release_lease(self) -> None:
        await self.try_acquire(0)
