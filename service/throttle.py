"""Throttles bulk work on a worker's event loop, so that lists get at least half of its time."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_IDLE_TIME_RATIO = 1  # seconds of idle time for each second of work
_MAX_IDLE_SECONDS = 0.5
_BUSY_SECONDS = 0.5  # after a list; a worker that is not busy is not throttled


class BackgroundThrottle:
    def __init__(self) -> None:
        self._busy_until = self._idle_until = 0.0

    def record_request(self) -> None:
        self._busy_until = time.monotonic() + _BUSY_SECONDS

    @property
    def is_busy(self) -> bool:
        return time.monotonic() < self._busy_until

    @asynccontextmanager
    async def acquire_time_slice(self) -> AsyncIterator[None]:
        """Wait out the idle time that earlier slices have incurred, then run the block."""
        await asyncio.sleep(max(0, self._idle_until - time.monotonic()) if self.is_busy else 0)
        start_time = time.monotonic()
        yield
        now = time.monotonic()
        idle_seconds = max(0, self._idle_until - now) + _IDLE_TIME_RATIO * (now - start_time)
        self._idle_until = now + min(idle_seconds, _MAX_IDLE_SECONDS)


background_throttle = BackgroundThrottle()  # one for the process's event loop
