"""The migration's lock, its resumption, and its refusal while an older replica is connected."""

import asyncio

import pytest

from nextitem.service.settings import Settings
from nextitem.service.storage import migrations, open_store
from nextitem.service.storage.redis.errors import MigrationRequiredError, RedisConfigurationError

pytestmark = pytest.mark.anyio


@pytest.fixture
def step_log(server, monkeypatch):
    """The names of the steps that have started, on a store in an old format."""
    step_log = []

    async def migrate_first(*_):
        step_log.append("first")
        await asyncio.sleep(0.05)

    async def migrate_second(*_):
        step_log.append("second")
        await asyncio.sleep(0.2)

    server.client.set("nextitem:format", 1)
    monkeypatch.setattr(migrations, "STEPS", [migrate_first, migrate_second])
    return step_log


async def read_format(server):
    async with open_store(Settings(redis_url=server.url)) as store:
        return await store.client.call("GET", "nextitem:format")


async def test_concurrent_starts_run_each_step_once(server, step_log):
    assert await asyncio.gather(*(read_format(server) for _ in range(4))) == [b"3"] * 4
    assert step_log == ["first", "second"]


async def test_an_interrupted_migration_resumes_at_the_unfinished_step(server, step_log):
    start = asyncio.create_task(read_format(server))
    while "second" not in step_log:
        await asyncio.sleep(0.01)
    start.cancel()
    await asyncio.wait([start])
    assert server.client.get("nextitem:format") == b"3"  # so an older release refuses to start

    await read_format(server)
    await read_format(server)
    assert step_log == ["first", "second", "second"]


async def test_migration_is_refused_while_an_old_replica_polls(server, step_log):
    async def poll_as_old_replica():
        while True:
            server.client.xrevrange("nextitem:{catalogue}:changes", count=1)
            await asyncio.sleep(0.2)

    old_replica = asyncio.create_task(poll_as_old_replica())
    with pytest.raises(RedisConfigurationError, match="Stop every older replica"):
        await read_format(server)
    old_replica.cancel()

    assert (step_log, server.client.get("nextitem:format")) == ([], b"1")


async def test_a_store_that_was_unreachable_at_the_start_migrates_later(server, step_log):
    server.kill()
    async with open_store(Settings(redis_url=server.url), required=False) as store:
        server.start()
        with pytest.raises(MigrationRequiredError):
            await store.check_connection()
        await store.probe_writes()
        await store.check_connection()

    assert step_log == ["first", "second"]
