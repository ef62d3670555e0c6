"""Requests for lists, and the response. It is serialized directly, and tested against this."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from nextitem.service.api.schemas.common import build_example_config
from nextitem.service.serving.options import JsonListOptions, RequestOptions, accept_single_value
from nextitem.service.serving.pagination import MAX_CANDIDATES
from nextitem.service.serving.recommendation_service import ListRequest
from nextitem.service.validation import Id, Ids

MAX_LISTS_PER_PAGE = 12

ItemIds = Annotated[list[Id], Field(max_length=MAX_CANDIDATES, fail_fast=True)]


class UserRequestOptions(RequestOptions, frozen=True):
    user_id: Id | None = Field(
        None, description="The user who will see the list. Their history and dislikes apply."
    )


class TogetherRequestOptions(UserRequestOptions, frozen=True):
    item: ItemIds = Field(min_length=1, description="The product, or each item of the basket.")


class RecommendationRequest(
    JsonListOptions, RequestOptions, frozen=True, extra="forbid", strict=True
):
    """The inputs and options of one list."""

    user_id: Id | None = Field(None, description="Read this user's stored history.")
    history: Ids | None = Field(
        None, description="Item ids, oldest first, appended to any stored history. Not stored."
    )
    candidates: ItemIds | None = Field(
        None, description="Rank only these. Unknown ones come last, in the order given."
    )
    together: Annotated[ItemIds, accept_single_value(ItemIds)] = Field(
        [], description="List what is bought in the same order as all of these."
    )
    similar_to: Id | None = Field(None, description="List the items that are like this one.")
    trending: bool = Field(False, description="List what is popular now.")

    @model_validator(mode="after")
    def _validate_list_type(self) -> Self:
        if bool(self.together) + (self.similar_to is not None) + self.trending > 1:
            raise ValueError("Give only one of together, similar_to and trending")
        return self

    def to_list_request(self, page_user_id: str | None = None) -> ListRequest:
        return ListRequest(
            self,
            self.user_id or page_user_id,
            self.similar_to,
            self.together,
            self.trending,
            self.candidates,
            self.history,
        )


class PageRequest(BaseModel, extra="forbid", strict=True):
    """Several lists that are shown together."""

    user_id: Id | None = Field(None, description="The user of every list.")
    lists: list[RecommendationRequest] = Field(
        min_length=1,
        max_length=MAX_LISTS_PER_PAGE,
        fail_fast=True,
        description="An item goes to the first list that ranks it.",
    )

    @model_validator(mode="after")
    def _validate_user_ids(self) -> Self:
        if len({self.user_id, *(entry.user_id for entry in self.lists)} - {None}) > 1:
            raise ValueError("Give one user_id for all the lists of a page")
        return self

    def to_list_requests(self) -> list[ListRequest]:
        return [entry.to_list_request(self.user_id) for entry in self.lists]


class HistoryContribution(BaseModel):
    item_id: str
    weight: float = Field(description="How much this item of the history raised the score.")


class RecommendedItem(BaseModel):
    item_id: str
    score: float
    title: str | None
    attributes: dict[str, Any] = Field({}, description="Only with `fields`.")
    because: list[HistoryContribution] = Field([], description="Only with `explain`.")
    signals: dict[str, float] = Field({}, description="The score's terms. Only with `explain`.")
    reason: str = Field(
        "",
        description="With `explain`, the key of `signals` or the rule that listed the item.",
    )
    placed: Literal["pin", "explore"] | None = Field(
        None, description="With `explain`, the rule that set the position, if the score did not."
    )


class ExperimentArm(BaseModel):
    name: str = Field(description="Of the experiment.")
    arm: str


class RecommendationResponse(BaseModel):
    model_config = build_example_config(
        items=[{"item_id": "85123A", "score": 7.1, "title": "Lantern"}],
        source="model",
        model_version="20260301-120000-0acbf",
        recommendation_id="20260301-120000-0acbf:model::home:IlCd3kq0hTe2cO0BAHoQyvR1mZ4x",
        cursor="x0QmVh3nP1kq8Zt2",
    )

    items: list[RecommendedItem]
    source: Literal["model", "trending", "external"]
    model_version: str | None
    recommendation_id: str = Field(description="Send it with the events that this list leads to.")
    cursor: str | None = Field(description="Requests the next items. Null if there are none.")
    degraded: bool = Field(False, description="Present, and true, while Redis is unavailable.")
    held_out: bool = Field(False, description="Present, and true, for a user in the holdout.")
    experiment: ExperimentArm | None = Field(None, description="Present in an experiment.")


class PageResponse(BaseModel):
    lists: list[RecommendationResponse] = Field(description="In the order of the request.")
