"""Makes Redis the model authority for a store whose current model was only in a directory."""

import asyncio
import logging

from nextitem.errors import UserError
from nextitem.model.bundle.registry import LocalRegistry
from nextitem.service.settings import Settings
from nextitem.service.storage.model_store import ModelStore
from nextitem.service.storage.redis.client import RedisClient

logger = logging.getLogger(__name__)


async def migrate_models(client: RedisClient, settings: Settings) -> None:
    """If Redis has no current model, publish the home's, and its rollback target. Idempotent.

    Format 1 kept no models in Redis. Format 2 kept them under the same keys as format 3.
    """
    if not settings.redis_url:
        return
    store, local = ModelStore(client), LocalRegistry(settings.home)
    snapshot, state = await store.read_snapshot(), local.read_activations()
    if snapshot.activations.current or not state.current:
        return
    for version in state.versions[:2]:
        try:
            bundle = await asyncio.to_thread(local.open, version)
        except UserError as error:
            logger.warning("Model %s was not published to Redis. %s", version, error)
        else:
            await store.upload_bundle(bundle)
    await store.replace_activations(snapshot, state)
