"""Parameter types that routes share, and the declaration of a route's access level."""

from typing import Annotated, Any, Literal

from fastapi import Depends, Path, Request

from nextitem.limits import MAX_ID_LENGTH
from nextitem.service.api.authentication import AccessLevel, Caller
from nextitem.service.api.routes.fast_path import ParameterResolver
from nextitem.service.api.schemas.common import decode_path_id
from nextitem.service.problems import MEDIA_TYPE
from nextitem.service.storage import Store
from nextitem.service.worker import Worker

_ERROR_DESCRIPTIONS = {
    401: "The key is missing or wrong, or the token has expired.",
    403: "The credential does not allow this or, with no key set, the caller is remote.",
    404: "There is no such resource.",
    409: "The current state does not allow this.",
    412: "The `If-Match` or `If-None-Match` condition does not hold.",
    413: "The body or the URL is too large.",
    422: "The request is invalid.",
    503: "Redis is unavailable, or too many requests are in progress. See `Retry-After`.",
}


def declare_access(
    level: AccessLevel, *error_statuses: int, write_key: Literal["request", "url"] | None = None
) -> dict[str, Any]:
    """Return keyword arguments for a route's decorator, which `RequestMiddleware` enforces.

    Args:
        level: The lowest access level that may call the route.
        *error_statuses: The route's errors, beyond those that every route has.
        write_key: Where an SDK puts the credential. "request" is Basic authentication or the
            body's `writeKey`. "url" is the path's `write_key` or the query's `writeKey`.
    """
    is_public = level is AccessLevel.ANYONE
    statuses = (403, 413, 422) if is_public else (401, 403, 413, 422, 503)
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDocument"}}}
    access: dict[str, Any] = {
        "x-role": level.name.lower(),
        "security": [] if is_public else [{"key": []}, {}],
    }
    if write_key:
        access |= {"x-write-key": write_key, "security": [{"writeKey": []}, *access["security"]]}
    return {
        "responses": {
            status: {"description": _ERROR_DESCRIPTIONS[status], "content": content}
            for status in sorted((*statuses, *error_statuses))
        },
        "openapi_extra": access,
    }


async def _get_worker(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker


async def _get_available_store(request: Request) -> Store:
    worker = await _get_worker(request)
    worker.health.require_redis()
    return worker.store


async def _get_caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


def declare_path_id(name: str, example: str) -> Any:
    """Return a dependency that gives the path parameter `name`, percent-decoded."""
    # The limits apply to the decoded id, so they are only published here.
    limits = {"minLength": 1, "maxLength": MAX_ID_LENGTH}
    declaration = Path(
        alias=name, description="Percent-encoded.", examples=[example], json_schema_extra=limits
    )

    async def decode_segment(segment: Annotated[str, declaration]) -> str:
        return decode_path_id(name, segment)

    return Depends(decode_segment)


def _build_path_id_resolver(name: str) -> ParameterResolver:
    return ParameterResolver(lambda request: decode_path_id(name, request.path_parameters[name]))


CurrentWorker = Annotated[
    Worker, Depends(_get_worker), ParameterResolver(lambda request: request.worker)
]
AvailableStore = Annotated[Store, Depends(_get_available_store)]
CurrentCaller = Annotated[
    Caller, Depends(_get_caller), ParameterResolver(lambda request: request.caller)
]
UserId = Annotated[str, declare_path_id("user_id", "ada"), _build_path_id_resolver("user_id")]
ItemId = Annotated[str, declare_path_id("item_id", "85123A"), _build_path_id_resolver("item_id")]
