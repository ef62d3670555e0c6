"""What a credential may do within a route that it can call."""

from nextitem.model.data.events import Event
from nextitem.model.data.roles import EventRole, EventTypeMapping
from nextitem.service.api.authentication import AccessLevel, Caller
from nextitem.service.problems import ProblemError
from nextitem.service.serving.recommendation_service import ListRequest

# The write key reads nothing: counts would reveal which users and events are stored.
WRITE_KEY_RESPONSE = b'{"success":true}'

_TOKEN_OPTIONS = {"shelf", "cursor", "user_id", "item", "together", "similar_to", "trending"}
_REVENUE_ROLES = (EventRole.PURCHASE, EventRole.REFUND)


class ForbiddenError(ProblemError):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(403, f"{field}: {reason}.")
        self.field = field
        self.reason = reason


def authorize_list_request(caller: Caller, request: ListRequest) -> ListRequest:
    """Return `request`, for the token's user if `caller` has a token, or raise a 403 error."""
    options = request.options
    if caller.user_id is not None:
        if request.user_id not in (None, caller.user_id):
            raise ForbiddenError("user_id", "The token belongs to another user")
        if forbidden_options := options.model_fields_set - _TOKEN_OPTIONS:
            raise ForbiddenError(
                min(forbidden_options), "A token cannot set this; put it in the shelf"
            )
        if options.shelf is None:
            raise ForbiddenError("shelf", "A token gets lists only through a stored shelf")
        return request._replace(user_id=caller.user_id)
    if caller.access_level < AccessLevel.ADMIN and options.cost_field is not None:
        raise ForbiddenError(
            options.cost_field,
            "This field is a cost, so it needs the key set as NEXTITEM_ADMIN_KEY. "
            "A stored shelf can filter on it for any caller",
        )
    return request


def authorize_events(caller: Caller, events: list[Event], mapping: EventTypeMapping) -> list[Event]:
    """Return `events` as `caller` may store them, or raise a 403 error.

    The write key's events become anonymous, and must be ingested with `only_anonymous`.
    """
    if caller.access_level >= AccessLevel.CLIENT:
        return events
    for event in events:
        if mapping.get_role(event.type) in _REVENUE_ROLES:
            raise ForbiddenError(
                "type",
                f"{event.type} is a purchase or a refund. "
                "Send it from your server, with the key set as NEXTITEM_API_KEY",
            )
        if caller.user_id not in (None, event.user_id):
            raise ForbiddenError("user_id", "The token belongs to another user")
    return [event._replace(anonymous=caller.user_id is None) for event in events]
