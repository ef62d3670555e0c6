"""Posting events, and the report of recent activity."""

from typing import Annotated

import orjson
from fastapi import APIRouter, Body

from nextitem.model.data.events import PLACEHOLDER_ID_MESSAGE, PLACEHOLDER_IDS, Event
from nextitem.model.data.roles import EventRole, EventTypeMapping
from nextitem.service.api.authentication import AccessLevel
from nextitem.service.api.authorization import WRITE_KEY_RESPONSE, authorize_events
from nextitem.service.api.routes.fast_path import ParameterResolver, register_fast_route
from nextitem.service.api.routes.parameters import CurrentCaller, CurrentWorker, declare_access
from nextitem.service.api.schemas.activity import Activity
from nextitem.service.api.schemas.events import IngestResponse, NewEvent, NewEvents, parse_events
from nextitem.service.api.schemas.tokens import WriteKeyResponse
from nextitem.service.problems import convert_validation_errors

router = APIRouter(tags=["Events"])

_EVENT_EXAMPLES = [
    {"user_id": "ada", "item_id": "85123A"},
    [{"user_id": "ada", "item_id": "22423", "type": "buy", "timestamp": "2026-03-01T12:00:00Z"}],
]


@router.post(
    "/events", response_model=IngestResponse | WriteKeyResponse, **declare_access(AccessLevel.WRITE)
)
@register_fast_route
async def store_events(
    worker: CurrentWorker,
    caller: CurrentCaller,
    posted: Annotated[
        NewEvent | NewEvents,
        Body(examples=_EVENT_EXAMPLES),
        ParameterResolver(lambda call: parse_events(call.body)),
    ],
) -> bytes:
    """One event, an array or JSON Lines. Answers once they are stored, or refuses them all."""
    mapping = worker.settings.roles
    events = authorize_events(caller, _build_events(posted, mapping), mapping)
    is_write_key = caller.access_level is AccessLevel.WRITE
    counts = await worker.ingestor.ingest(events, combines_lines=True, only_anonymous=is_write_key)
    return WRITE_KEY_RESPONSE if is_write_key else orjson.dumps(counts)


@router.get("/activity", **declare_access(AccessLevel.ADMIN))
async def activity(worker: CurrentWorker) -> Activity:
    """What has arrived at any replica since yesterday, and what was refused."""
    worker.health.require_redis()
    await worker.replication.wait_for_writes()
    return Activity.model_validate(await worker.activity.build_report())


def _build_events(posted: NewEvent | list[NewEvent], mapping: EventTypeMapping) -> list[Event]:
    """Raises a 422 error for a placeholder user id, or for a missing item id."""
    events = [
        Event(
            fields["user_id"],
            fields.get("item_id") or "",
            fields.get("timestamp"),
            fields.get("type"),
            fields.get("event_id"),
            fields.get("recommendation_id") or None,
            fields.get("value"),
            False,
            fields.get("order_id"),
            fields.get("quantity"),
            fields.get("currency"),
        )
        for fields in (posted if isinstance(posted, list) else [posted])
    ]
    for index, event in enumerate(events):
        if event.user_id in PLACEHOLDER_IDS:
            field, error = "user_id", {"type": "value_error", "msg": PLACEHOLDER_ID_MESSAGE}
        elif event.item_id or (event.order_id and mapping.get_role(event.type) is EventRole.REFUND):
            continue
        else:
            field, error = "item_id", {"type": "missing"}
        location = (index, field) if isinstance(posted, list) else (field,)
        raise convert_validation_errors([{"loc": location, **error}])
    return events
