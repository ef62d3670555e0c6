"""The errors that the Redis client raises, and their translation from redis-py's."""

import logging
import re
from functools import cache

from redis.exceptions import (
    AuthenticationError,
    ClusterCrossSlotError,
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
    ResponseError,
)

from nextitem.errors import UserError

logger = logging.getLogger(__name__)


class RedisUnavailableError(UserError):
    """Redis is unreachable, too slow, or refusing writes. The same call may succeed later."""


class RedisConfigurationError(RedisUnavailableError):
    """Redis answers, but cannot be used until an operator changes something."""


class RedisReadOnlyError(RedisUnavailableError):
    """The server is a replica. Reads still work."""


class RedisFullError(RedisUnavailableError):
    """Redis has reached `maxmemory`. Reads and deletions still work."""


class RedisCommandError(RedisUnavailableError):
    """Redis answered a command with an error."""


class MigrationRequiredError(RedisUnavailableError):
    """The data in Redis has an older format."""


class StreamOffsetExpiredError(Exception):
    """A change log no longer holds the entries after a reader's offset, so it must load again."""


def translate_error(error: Exception, timeout_seconds: float) -> RedisUnavailableError:
    match error:
        case AuthenticationError():
            return RedisConfigurationError(
                "Redis refused the user name or password in NEXTITEM_REDIS_URL."
            )
        case TimeoutError():
            return RedisUnavailableError(f"A Redis command timed out after {timeout_seconds:g} s.")
        case ReadOnlyError():
            return RedisReadOnlyError(
                "Redis is a read-only replica: NEXTITEM_REDIS_URL must name a primary."
            )
        case OutOfMemoryError():
            return RedisFullError(
                "Redis has reached maxmemory, so it refuses new data. Raise maxmemory, or delete "
                "users or items."
            )
        case ClusterCrossSlotError():
            return RedisConfigurationError(
                "This Redis shards its keys by slot: add ?sharded=1 to NEXTITEM_REDIS_URL."
            )
        case ResponseError():
            return RedisCommandError(f"Redis refused a command: {error}")
    return RedisUnavailableError(f"Redis cannot be reached: {error}")


def is_forbidden(error: ResponseError) -> bool:
    """Whether an ACL, a proxy or a provider has disabled the command.

    Redis has no error code for an unknown command, so only its reply can tell.
    """
    return isinstance(error, NoPermissionError) or bool(
        re.search("permission|(unknown|unsupported) command", str(error), re.I)
    )


@cache
def warn_once(message: str) -> None:
    """A process that reconnects repeatedly, as the trainer does, logs each warning once."""
    logger.warning(message)
