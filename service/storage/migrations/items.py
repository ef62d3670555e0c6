"""Converts the catalogue's hashes of formats 1 and 2 into entries of its log."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from nextitem.service.settings import Settings
from nextitem.service.storage.item_store import (
    MAX_BATCH_UPDATES,
    MIN_REBUILD_LOG_SIZE,
    ItemStore,
    encode_batches,
)
from nextitem.service.storage.redis.client import RedisClient, build_eval_command
from nextitem.service.storage.redis.errors import RedisFullError
from nextitem.times import UNTIMED

# One step, so that a kill cannot leave an item with only some of its parts.
_DELETE_SCRIPT = b"""#!lua flags=allow-oom
for _, key in ipairs(KEYS) do
  for _, item_id in ipairs(ARGV) do redis.call("HDEL", key, item_id) end
end"""


async def migrate_items(client: RedisClient, settings: Settings) -> None:
    """Move a page of items at a time. A page that is converted twice gives the same entries."""
    store, prefix = ItemStore(client, settings.home), f"{client.keys.prefix}:{{catalogue}}"
    keys = [f"{prefix}:{name}" for name in ("items", "attributes", "marks")]
    cursor = None
    while cursor != b"0":
        cursor, pairs = await client.call("HSCAN", keys[0], cursor or 0, "COUNT", MAX_BATCH_UPDATES)
        if item_ids := pairs[::2]:
            columns = await client.run([("HMGET", key, *item_ids) for key in keys[1:]])
            updates = map(_convert_item, item_ids, pairs[1::2], *columns, strict=True)
            for batch in encode_batches(updates, merge_attributes=False):
                await store.log.append_batch(batch, allow_out_of_memory=True)
            await client.write([build_eval_command(_DELETE_SCRIPT, keys, *item_ids)])
    await client.call("UNLINK", *keys, f"{prefix}:changes")
    # Otherwise every worker would replay the whole catalogue at its first start.
    if await client.call("XLEN", f"{prefix}:log") * MAX_BATCH_UPDATES > 2 * MIN_REBUILD_LOG_SIZE:
        with suppress(RedisFullError):
            await store.rebuild_index()


def _convert_item(
    item_id: bytes, lines: bytes, attributes: bytes | None, marks: bytes | None
) -> dict[str, Any]:
    """`lines` has three JSON values, and `marks`, which format 1 lacks, has two."""
    title, categories, available = map(from_json, lines.split(b"\n"))
    added, blocked = from_json(b"[%b]" % marks) if marks else (UNTIMED, False)
    return {
        "item_id": item_id.decode(),
        "title": title,
        "categories": categories,
        "available": available,
        "attributes": from_json(attributes or b"{}"),
        "blocked": blocked,
        "added": added,
        "deleted": available is None,
    }
