"""A worker's copy of the catalogue. It follows the log, and moves to each new snapshot."""

import asyncio
import logging
import pickle
import sys
import time
from contextlib import suppress

from nextitem.model.item_index.index import ItemIndex
from nextitem.service.settings import Settings
from nextitem.service.storage import RedisUnavailableError, StreamOffsetExpiredError
from nextitem.service.storage.item_log import CorruptSnapshotError
from nextitem.service.storage.item_store import MIN_REBUILD_LOG_SIZE, ItemIndexReplica, ItemStore

logger = logging.getLogger(__name__)

_SNAPSHOT_WAIT_SECONDS = 0.4  # for a new snapshot, before it is left to load in the background
_RETRY_SECONDS = 10

# A rebuild costs O(rows), so it is due once the log has a share of that many updates. A burst of
# updates defers it, since each worker reapplies the updates that arrive during a rebuild.
_ROWS_PER_LOGGED_UPDATE = 64
_BURST_LOG_FACTOR = 10
_BURST_MIN_UPDATES = 200  # in one pull
_BURST_TIMEOUT_SECONDS = 2


class CatalogueView:
    """Independent of the model, so that a model change or a rollback reads no item again.

    With `builder_settings`, as in a worker, it also starts the rebuilds that become due.
    """

    def __init__(self, store: ItemStore, builder_settings: Settings | None = None) -> None:
        self.index = ItemIndex()  # replaced at each new snapshot
        self._store = store
        self._builder_settings = builder_settings
        self._replica: ItemIndexReplica | None = None
        self._lock = asyncio.Lock()
        self._load_task: asyncio.Task[ItemIndexReplica] | None = None
        self._rebuild_task: asyncio.Task[None] | None = None
        self._burst_end_time = self._load_retry_time = 0.0

    @property
    def is_current(self) -> bool:
        """False while the published snapshot, which may hold an imported file, is not loaded."""
        return bool(self._replica and self._replica.snapshot == self._replica.published_snapshot)

    async def pull(self) -> None:
        """Bring `index` up to date. It keeps following the log while a large snapshot loads."""
        async with self._lock:
            replica = await self._apply_log(self._replica)
            if replica is None or not self.is_current or self._load_task:
                replica = await self._switch_snapshot(replica)
            self._replica, self.index = replica, replica.index
            if (settings := self._builder_settings) and self._is_rebuild_due(replica):
                self._rebuild_task = asyncio.create_task(self._rebuild_index(replica, settings))

    async def aclose(self) -> None:
        tasks = [task for task in (self._load_task, self._rebuild_task) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _apply_log(self, replica: ItemIndexReplica | None) -> ItemIndexReplica | None:
        """Return `replica`, or None if it can no longer follow the log."""
        if replica is None:
            return None
        log_size = replica.log_size
        try:
            await replica.apply_log()
        except StreamOffsetExpiredError:
            return None
        if replica.log_size - log_size >= _BURST_MIN_UPDATES:
            self._burst_end_time = time.monotonic() + _BURST_TIMEOUT_SECONDS
        return replica

    async def _switch_snapshot(self, current: ItemIndexReplica | None) -> ItemIndexReplica:
        """Return a replica of the new snapshot, or `current` while that is still loading."""
        if current and time.monotonic() < self._load_retry_time:
            return current
        while True:
            timeout = 0 if self._load_task else _SNAPSHOT_WAIT_SECONDS
            task = self._load_task or asyncio.create_task(self._store.open_replica())
            self._load_task = task
            await asyncio.wait([task], timeout=timeout if current else None)
            if current and not task.done():
                return current
            self._load_task = None
            if current and isinstance(error := task.exception(), OSError | CorruptSnapshotError):
                logger.error("The catalogue's new snapshot could not be loaded. %s", error)
                self._load_retry_time = time.monotonic() + _RETRY_SECONDS
                return current
            if replica := await self._apply_log(task.result()):
                return replica

    def _is_rebuild_due(self, replica: ItemIndexReplica) -> bool:
        if not self.is_current or (self._rebuild_task and not self._rebuild_task.done()):
            return False
        threshold = max(MIN_REBUILD_LOG_SIZE, len(replica.index) // _ROWS_PER_LOGGED_UPDATE)
        if time.monotonic() < self._burst_end_time:
            threshold *= _BURST_LOG_FACTOR
        return replica.log_size >= threshold

    async def _rebuild_index(self, replica: ItemIndexReplica, settings: Settings) -> None:
        item_log, error = self._store.log, None
        with suppress(RedisUnavailableError):
            if await item_log.is_download_in_progress():
                return
            async with item_log.lock_rebuilds(wait=False) as is_locked:
                if is_locked and await item_log.read_descriptor() == replica.snapshot:
                    error = await _run_index_builder(settings)
        if error:
            logger.error("Rebuilding the item index failed, so its log keeps growing. %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _run_index_builder(settings: Settings) -> str | None:
    """Rebuild in a subprocess, whose memory and GIL are its own. Return the error, if any."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "nextitem.service.serving.index_builder"),
        stdin=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        _, output = await process.communicate(pickle.dumps(settings))
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if not process.returncode:
        return None
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
    return f"Exit status {process.returncode}: {last_line}"
