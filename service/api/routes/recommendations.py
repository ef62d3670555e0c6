"""The list routes."""

from collections.abc import Awaitable
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query

from nextitem.service.api.authentication import AccessLevel, Caller
from nextitem.service.api.authorization import authorize_list_request
from nextitem.service.api.routes.fast_path import register_fast_route
from nextitem.service.api.routes.parameters import (
    CurrentCaller,
    CurrentWorker,
    ItemId,
    UserId,
    declare_access,
)
from nextitem.service.api.schemas.recommendations import (
    PageRequest,
    PageResponse,
    RecommendationRequest,
    RecommendationResponse,
    TogetherRequestOptions,
    UserRequestOptions,
)
from nextitem.service.serving.options import RequestOptions
from nextitem.service.serving.recommendation_service import ListRequest
from nextitem.service.worker import Worker

router = APIRouter(tags=["Lists"])

_LIST_ROUTE: dict[str, Any] = {
    "response_model": RecommendationResponse,
    **declare_access(AccessLevel.USER, 404),
}
_REQUEST_EXAMPLES = [
    {"history": ["85123A", "22423"], "k": 5},
    {"user_id": "ada", "candidates": ["85123A", "22423", "47566"]},
    {"user_id": "ada", "together": ["22699", "22697"]},
]
_PAGE_EXAMPLE = {"user_id": "ada", "lists": [{"k": 8}, {"together": ["22699"]}, {"trending": True}]}


@router.get("/recommend/{user_id}", **_LIST_ROUTE)
@register_fast_route
async def recommend_to_user(
    worker: CurrentWorker,
    caller: CurrentCaller,
    user_id: UserId,
    options: Annotated[RequestOptions, Query()],
) -> bytes:
    """This user's next items. A user with no known items gets the trending list."""
    return await _serve_list(worker, caller, ListRequest(options, user_id))


@router.post("/recommend", **_LIST_ROUTE)
@register_fast_route
async def recommend(
    worker: CurrentWorker,
    caller: CurrentCaller,
    body: Annotated[RecommendationRequest, Body(examples=_REQUEST_EXAMPLES)],
) -> bytes:
    """Any kind of list, also for a session that is not stored, or of your own candidates."""
    return await _serve_list(worker, caller, body.to_list_request())


@router.get("/together", **_LIST_ROUTE)
@register_fast_route
async def bought_together(
    worker: CurrentWorker,
    caller: CurrentCaller,
    options: Annotated[TogetherRequestOptions, Query()],
) -> bytes:
    """What is bought in the same order as all of these items: for a product page or a basket."""
    request = ListRequest(options, options.user_id, together=options.item)
    return await _serve_list(worker, caller, request)


@router.get("/similar/{item_id}", **_LIST_ROUTE)
@register_fast_route
async def similar_items(
    worker: CurrentWorker,
    caller: CurrentCaller,
    item_id: ItemId,
    options: Annotated[UserRequestOptions, Query()],
) -> bytes:
    """Items like this one, by their events and their content."""
    request = ListRequest(options, options.user_id, similar_to=item_id)
    return await _serve_list(worker, caller, request)


@router.get("/trending", **_LIST_ROUTE)
@register_fast_route
async def trending_items(
    worker: CurrentWorker, caller: CurrentCaller, options: Annotated[UserRequestOptions, Query()]
) -> bytes:
    """The items that are popular now, in the same order for everyone."""
    return await _serve_list(worker, caller, ListRequest(options, options.user_id, trending=True))


@router.post("/pages", response_model=PageResponse, **declare_access(AccessLevel.USER, 404))
@register_fast_route
async def recommend_page(
    worker: CurrentWorker,
    caller: CurrentCaller,
    body: Annotated[PageRequest, Body(examples=[_PAGE_EXAMPLE])],
) -> bytes:
    """Several lists in one request, each of them full, with no item in two of them."""
    return await worker.recommendation_service.recommend_page(
        [authorize_list_request(caller, request) for request in body.to_list_requests()],
        is_admin=caller.access_level is AccessLevel.ADMIN,
    )


def _serve_list(worker: Worker, caller: Caller, request: ListRequest) -> Awaitable[bytes]:
    return worker.recommendation_service.recommend_list(
        authorize_list_request(caller, request), is_admin=caller.access_level is AccessLevel.ADMIN
    )
