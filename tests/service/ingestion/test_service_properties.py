import asyncio
from datetime import UTC, datetime, timedelta, timezone
from urllib.parse import quote

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextitem.model.data.histories import hash_item_ids
from nextitem.service.api.query_string import parse_query_options
from nextitem.service.api.schemas.common import decode_path_id
from nextitem.service.api.schemas.events import parse_events
from nextitem.service.batcher import Batcher
from nextitem.service.problems import ProblemError
from nextitem.service.serving import pagination
from nextitem.service.serving.options import RequestOptions

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
any_id = st.text(min_size=1, max_size=256)


@seeded
@given(
    st.lists(st.lists(any_id, min_size=1, max_size=5), min_size=1, max_size=4), st.integers(1, 8)
)
def test_a_cursor_holds_every_page_and_is_refused_when_cut(pages, cut):
    served = b""
    for page in pages:
        text = pagination.encode_cursor(
            served + hash_item_ids(page).tobytes(), pagination.MAX_PAGINATION_DEPTH
        )
        served = pagination.decode_cursor(text)
    assert served == hash_item_ids(item for page in pages for item in page).tobytes()
    with pytest.raises(ProblemError):
        pagination.decode_cursor(text[:-cut])


@seeded
@given(any_id)
def test_an_id_is_the_same_in_a_path_a_query_and_a_body(name):
    assert decode_path_id("user_id", quote(name, safe="")) == name
    assert parse_query_options(
        RequestOptions, f"exclude={quote(name, safe='')}".encode()
    ).exclude == [name]
    assert parse_events(orjson.dumps({"user_id": name, "item_id": 1}))["user_id"] == name


@seeded
@given(st.integers(2 * 10**11, 17 * 10**11), st.integers(-12, 14))
def test_a_time_is_the_same_in_every_unit_and_zone(milliseconds, hours):
    instant = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds)
    local = instant.astimezone(timezone(timedelta(hours=hours)))
    timestamps = [milliseconds, milliseconds / 1000, local, instant.replace(tzinfo=None)]
    events = [{"user_id": 1, "item_id": 1, "timestamp": value} for value in timestamps]
    assert {event["timestamp"] for event in parse_events(orjson.dumps(events))} == {
        milliseconds * 1000
    }


def test_a_failed_or_abandoned_call_harms_no_other_batch():
    batches = []

    async def invert_numbers(numbers):
        batches.append(numbers)
        return [1 / number for number in numbers]

    async def submit_calls():
        submit = Batcher(invert_numbers, max_batch_size=2).submit
        calls = [submit(number) for number in (0, 1, 2, 4, 5)]
        calls.pop(2).cancel()
        return await asyncio.gather(*calls, return_exceptions=True)

    failed, same_batch, *others = asyncio.run(submit_calls())
    assert batches == [[0, 1], [2, 4], [5]]
    assert failed is same_batch and isinstance(failed, ZeroDivisionError)
    assert others == [0.25, 0.2]
