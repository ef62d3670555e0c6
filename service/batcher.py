"""Joins concurrent calls into one. A batch takes what is waiting, and never waits for more."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence


class Batcher[Call, Result]:
    def __init__(
        self, run_batch: Callable[[list[Call]], Awaitable[Sequence[Result]]], max_batch_size: int
    ) -> None:
        self._run_batch = run_batch
        self._max_batch_size = max_batch_size
        self._loop = asyncio.get_running_loop()
        self._queue: list[tuple[Call, asyncio.Future[Result]]] = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, call: Call) -> asyncio.Future[Result]:
        future = self._loop.create_future()
        self._queue.append((call, future))
        if self._task is None:
            self._task = self._loop.create_task(self._drain_queue())
        return future

    async def _drain_queue(self) -> None:
        while self._queue:
            batch, self._queue = (
                self._queue[: self._max_batch_size],
                self._queue[self._max_batch_size :],
            )
            try:
                results = await self._run_batch([call for call, _ in batch])
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            if self._queue:
                await asyncio.sleep(0)  # lets these responses be written, and other tasks run
        self._task = None
