"""Events as they are posted."""

import re
from typing import Annotated, NotRequired

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    with_config,
)
from typing_extensions import TypedDict

from nextitem.limits import MAX_ID_LENGTH, MAX_QUANTITY
from nextitem.model.data.events import parse_currency
from nextitem.service.api.schemas.common import Timestamp, build_example_config
from nextitem.service.validation import MAX_BATCH_SIZE, Id


@with_config(ConfigDict(extra="forbid"))
class NewEvent(TypedDict):
    """Something a user did with an item.

    `timestamp` is ISO 8601 (UTC if it has no zone), or seconds or milliseconds since 1970, and
    defaults to now. An event with a `timestamp` or an `event_id` can always be sent again.
    `value` is the total for all units. Purchases with one `order_id` and item are added up within a
    request, and are duplicates in a later one. Only the refund of a whole order has no `item_id`.
    """

    user_id: Id
    item_id: NotRequired[Id | None]
    timestamp: NotRequired[Timestamp | None]
    type: NotRequired[Id | None]
    event_id: NotRequired[Id | None]
    recommendation_id: NotRequired[Annotated[str, Field(max_length=MAX_ID_LENGTH)] | None]
    value: NotRequired[Annotated[float, Field(strict=True, allow_inf_nan=False)] | None]
    order_id: NotRequired[Id | None]
    quantity: NotRequired[Annotated[float, Field(strict=True, gt=0, le=MAX_QUANTITY)] | None]
    currency: NotRequired[Annotated[str, AfterValidator(parse_currency)] | None]


NewEvents = Annotated[list[NewEvent], Field(max_length=MAX_BATCH_SIZE, fail_fast=True)]
_EVENT_ADAPTER = TypeAdapter(NewEvent)
_EVENTS_ADAPTER: TypeAdapter[list[NewEvent]] = TypeAdapter(NewEvents)
_ARRAY_START = re.compile(rb"\s*\[")
_LINE_END = re.compile(rb"\}(?=[ \t\r]*+\n\s*+\{)")  # no single JSON value holds this


def parse_events(body: bytes) -> NewEvent | list[NewEvent]:
    """Parse one event, an array, or JSON Lines."""
    if _ARRAY_START.match(body):
        return _EVENTS_ADAPTER.validate_json(body)
    if _LINE_END.search(body):
        return _EVENTS_ADAPTER.validate_json(b"[%b]" % _LINE_END.sub(b"},", body))
    return _EVENT_ADAPTER.validate_json(body)


class IngestResponse(BaseModel):
    model_config = build_example_config(accepted=2, duplicates=0)

    accepted: int
    duplicates: int
    conflicts: int = Field(
        0, description="If any: the duplicate order lines whose total differs from the stored one."
    )
    too_old: int = Field(
        0, description="If any: events outside the history limit or the retention."
    )
    suppressed: int = Field(0, description="If any: events dated before their user's erasure.")
