"""The subprocess in which a worker rebuilds the item index. It reads `Settings` from stdin."""

import asyncio
import os
import pickle
import sys

from nextitem.service.settings import Settings
from nextitem.service.storage import open_store


async def rebuild_index(settings: Settings) -> None:
    async with open_store(settings) as store:
        await store.catalogue.rebuild_index()


if __name__ == "__main__":
    os.nice(5)
    asyncio.run(rebuild_index(pickle.load(sys.stdin.buffer)))
