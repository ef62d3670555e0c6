"""Checks that a Redis server is new enough, and that it keeps acknowledged writes."""

from redis.exceptions import ResponseError

from nextitem.service.storage.redis.connection_pool import NodeConnectionPool, list_online_replicas
from nextitem.service.storage.redis.errors import RedisConfigurationError, warn_once

MIN_MAJOR_VERSION = 7  # older servers reject a script's shebang
_OVERRIDE_HINT = "To accept the risk, set NEXTITEM_ALLOW_DATA_LOSS=1."


async def check_requirements(node: NodeConnectionPool, allows_data_loss: bool) -> str:
    """Return a description of the server's durability.

    Raises:
        RedisConfigurationError: It is too old or, unless `allows_data_loss`, it evicts keys or has
            neither an append-only file nor a replica.
    """
    info = await node.get_info()
    if not info:
        warn_once("Redis forbids INFO, so its persistence and eviction policy cannot be checked.")
        return "unknown: Redis forbids INFO"
    version = info.get("redis_version", str(MIN_MAJOR_VERSION))
    if int(version.partition(".")[0]) < MIN_MAJOR_VERSION:
        raise RedisConfigurationError(
            f"Redis {version} is too old. Install Redis {MIN_MAJOR_VERSION}.0 or newer, or Valkey, "
            "or set NEXTITEM_REDIS_URL to one."
        )

    # A URL that names a replica has a primary, so there are two copies in that case too.
    is_replicated = bool(list_online_replicas(info)) or info.get("role") == "slave"
    eviction_policy = info.get("maxmemory_policy", "noeviction")
    has_append_only_file = info.get("aof_enabled") != "0"
    risks = []
    if eviction_policy != "noeviction":
        risks.append(
            f"Redis has maxmemory-policy {eviction_policy}, so it deletes events when it is full. "
            "Set maxmemory-policy noeviction."
        )
    if not (has_append_only_file or is_replicated):
        risks.append(
            "Redis has no append-only file and no replica, so a restart loses acknowledged "
            "events. Set appendonly yes and appendfsync always."
        )
    if risks and not allows_data_loss:
        raise RedisConfigurationError(" ".join([*risks, _OVERRIDE_HINT]))
    for risk in risks:
        warn_once(risk)

    persistence = "no append-only file"
    if has_append_only_file:
        fsync_policy = await _get_fsync_policy(node)
        persistence = f"append-only file with appendfsync {fsync_policy}"
        if fsync_policy in ("everysec", "no") and not is_replicated:
            warn_once(
                f"Redis has appendfsync {fsync_policy} and no replica, so a power failure loses "
                "the newest acknowledged events. Set appendfsync always."
            )
    replication = "replicated" if is_replicated else "no replica"
    return f"{persistence}; {replication}; maxmemory-policy {eviction_policy}"


async def _get_fsync_policy(node: NodeConnectionPool) -> str:
    """Managed services answer `CONFIG GET` with an error of their own, or with nothing."""
    try:
        reply = await node.call("CONFIG", "GET", "appendfsync")
    except ResponseError:
        return "unknown"
    return str(reply[1].decode()) if reply else "unknown"
