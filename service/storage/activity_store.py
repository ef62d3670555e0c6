"""The activity log of all workers, in small sorted sets that expire after two days.

Only the set of recent events holds user ids. An erasure deletes a generation token, and events are
written only under the token that was current before their users were checked. So a write that was
delayed, or that raced with the erasure, cannot store an erased id again.
"""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import orjson

from nextitem.service.storage.redis.client import RedisClient, build_eval_command, load_script
from nextitem.times import DAY

# The log is bounded, and must be able to record that a full Redis refuses events.
_WRITE_SCRIPT = load_script("activity", allow_out_of_memory=True)

MAX_RECENT_ENTRIES = 50  # events, and the causes in each table of times
MAX_COUNTER_ENTRIES = 500  # in each table of counts; the rarest are dropped
_COUNT_TABLES = ("totals", "types", "missing_items", "rejections", "warnings")
_TIME_TABLES = {"rejections": "causes", "warnings": "warning-causes"}  # and their key suffixes
_GENERATION_TTL_SECONDS = 3600


class RecentEvent(NamedTuple):
    received: int
    user_id: str
    item_id: str
    time: int | None
    type: str | None
    value: float | None


@dataclass
class ActivityCounts:
    """By table name, each member's count and the time in microseconds when it last occurred."""

    counts: defaultdict[str, Counter[str]] = field(default_factory=partial(defaultdict, Counter))
    times: defaultdict[str, dict[str, int]] = field(default_factory=partial(defaultdict, dict))
    idempotency_token: str = field(default_factory=partial(secrets.token_hex, 8))


class ActivityStore:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._prefix = f"{client.keys.prefix}:{{activity}}:"
        self._events_key = f"{self._prefix}events"
        self._generation_key = f"{self._prefix}generation"
        self._token_key = f"{self._prefix}token:{secrets.token_hex(8)}"
        self._time_keys = [self._prefix + suffix for suffix in _TIME_TABLES.values()]

    async def get_generation(self) -> bytes:
        """Return a token that changes with every erasure. A full Redis refuses this call."""
        token = secrets.token_hex(8).encode()
        command = ("SET", self._generation_key, token, "NX", "GET", "EX", _GENERATION_TTL_SECONDS)
        return await self._client.call(*command) or token

    async def write(
        self, counts: ActivityCounts, events: Collection[RecentEvent], generation: bytes
    ) -> bool:
        """Add `counts`, once however often the same object is retried, and `events`.

        Returns False, with `counts` added but not `events`, if `generation` is no longer current.
        """
        members = {orjson.dumps(tuple(event)).decode(): event.received for event in events}
        updates = [
            _encode_update("ZADD", MAX_RECENT_ENTRIES, scores)
            for scores in (members, *(counts.times[table] for table in _TIME_TABLES))
        ]
        updates += [
            _encode_update("ZINCRBY", MAX_COUNTER_ENTRIES, counts.counts[table])
            for table in _COUNT_TABLES
        ]
        keys = [self._token_key, self._generation_key, self._events_key, *self._time_keys]
        keys += self._get_count_keys(_get_current_day())
        command = build_eval_command(
            _WRITE_SCRIPT, keys, counts.idempotency_token, generation, *updates
        )
        return bool(await self._client.call(*command))

    async def read_counts(self) -> tuple[int, ActivityCounts]:
        """Return the start of yesterday in UTC, in microseconds, and the counts since then."""
        today = _get_current_day()
        since = (today - 1) * DAY
        keys = [*self._time_keys, *self._get_count_keys(today - 1), *self._get_count_keys(today)]
        replies = await self._client.run([("ZRANGE", key, 0, -1, "WITHSCORES") for key in keys])
        score_sets = map(_decode_scores, replies)
        result = ActivityCounts()
        for table in _TIME_TABLES:
            times = next(score_sets).items()
            result.times[table] = {member: latest for member, latest in times if latest >= since}
        for table, scores in zip(_COUNT_TABLES * 2, score_sets, strict=True):
            result.counts[table].update(scores)
        return since, result

    async def read_events(self) -> list[RecentEvent]:
        """Return the recent events, oldest first."""
        members = await self._client.call("ZRANGE", self._events_key, 0, -1)
        return [RecentEvent(*orjson.loads(member)) for member in members]

    async def remove_users(self, user_ids: Collection[str]) -> None:
        """Remove these users' events, and invalidate writes in flight. A full Redis allows this."""
        await self._client.call("DEL", self._generation_key)
        events = [event for event in await self.read_events() if event.user_id in user_ids]
        if members := [orjson.dumps(tuple(event)) for event in events]:
            await self._client.call("ZREM", self._events_key, *members)

    def _get_count_keys(self, day: int) -> list[str]:
        return [f"{self._prefix}{table}:{day}" for table in _COUNT_TABLES]


def _get_current_day() -> int:
    return time.time_ns() // 1000 // DAY


def _encode_update(command: str, max_size: int, scores: Mapping[str, int]) -> bytes:
    """Scores are sent as text, because Lua would round a timestamp to 14 digits."""
    entries = [(str(score), member) for member, score in scores.items()]
    return orjson.dumps([command, max_size, entries])


def _decode_scores(reply: list[bytes]) -> dict[str, int]:
    pairs = zip(reply[::2], reply[1::2], strict=True)
    return {member.decode(): int(float(score)) for member, score in pairs}
