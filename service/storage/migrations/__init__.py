"""Converts Redis data of formats 1 and 2, which both store "1" as their format, to format 3.

One process converts, under a lock, while the others wait. The format key changes first, so that no
older release can start on partly converted data. `migration_key` exists until the last step has
finished, and records the finished steps, so a killed migration resumes at the next start.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from nextitem.service.embedded.server import EmbeddedRedis
from nextitem.service.settings import Settings
from nextitem.service.storage.migrations.counters import migrate_counters
from nextitem.service.storage.migrations.events import migrate_events
from nextitem.service.storage.migrations.items import migrate_items
from nextitem.service.storage.migrations.models import migrate_models
from nextitem.service.storage.redis.client import FORMAT, RedisClient
from nextitem.service.storage.redis.errors import RedisConfigurationError, RedisUnavailableError
from nextitem.service.storage.redis.lock import RedisLock

logger = logging.getLogger(__name__)

# In order. Each must be idempotent, because a step that was interrupted runs again.
STEPS: list[Callable[[RedisClient, Settings], Awaitable[None]]] = [
    migrate_events,
    migrate_items,
    migrate_models,
    migrate_counters,
]

LEASE_SECONDS = 10
_COMMAND_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.1
_MIN_IDLE_SECONDS = 2  # Redis counts a key's idle time in whole seconds
_IDLE_TIMEOUT_SECONDS = 5


async def migrate_store(settings: Settings, embedded_server: EmbeddedRedis | None) -> None:
    """Return once the data has the current format.

    Raises:
        RedisConfigurationError: A replica of an older release is still connected.
    """
    async with aclosing(
        RedisClient(settings, embedded_server, _COMMAND_TIMEOUT_SECONDS, is_migrating=True)
    ) as client:
        lock = RedisLock(client, f"{client.migration_key}:lock")
        while not await lock.try_acquire(LEASE_SECONDS):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        migration = asyncio.create_task(_run_steps(client, settings))
        try:
            while not (await asyncio.wait([migration], timeout=LEASE_SECONDS / 10))[0]:
                if not await lock.try_acquire(LEASE_SECONDS):
                    raise RedisUnavailableError("Another process has taken over the migration.")
        finally:
            migration.cancel()
            await asyncio.wait([migration])
            await lock.release_lease()
        migration.result()


async def _run_steps(client: RedisClient, settings: Settings) -> None:
    if int(await client.call("GET", client.keys.format) or FORMAT) < FORMAT:
        await _require_no_old_replica(client)
        await client.call("SADD", client.migration_key, "started")
        await client.call("SET", client.keys.format, FORMAT)
    if finished_steps := await client.call("SMEMBERS", client.migration_key):
        logger.warning("Converting the data in Redis to format %d.", FORMAT)
        for step in STEPS:
            if step.__name__.encode() not in finished_steps:
                await step(client, settings)
                await client.call("SADD", client.migration_key, step.__name__)
        await client.call("DEL", client.migration_key)


async def _require_no_old_replica(client: RedisClient) -> None:
    """Older workers do not name their connections, but poll one stream five times a second."""
    stream_key = f"{client.keys.prefix}:{{catalogue}}:changes"
    if not await client.call("EXISTS", stream_key):
        await client.call("XADD", stream_key, "MAXLEN", 0, "*", "", "")  # creates it empty
    deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS
    while await client.call("OBJECT", "IDLETIME", stream_key) < _MIN_IDLE_SECONDS:
        if time.monotonic() > deadline:
            raise RedisConfigurationError(
                f"The data in Redis must be converted to format {FORMAT}, but an older nextitem is "
                "still using it. Stop every older replica and trainer, then start this one again."
            )
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
