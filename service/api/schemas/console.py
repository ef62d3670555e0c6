"""Bodies of the console's private routes. They are not part of the public API."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, Field

from nextitem.service.api.schemas.recommendations import RecommendationRequest
from nextitem.service.metrics import TrafficStats
from nextitem.service.serving.shelves import ShelfConfig
from nextitem.service.validation import Id

MAX_ITEM_COUNT = 1_000

ConsoleItemIds = Annotated[list[Id], Field(max_length=MAX_ITEM_COUNT, fail_fast=True)]


class PreviewRequest(RecommendationRequest, frozen=True):
    draft: ShelfConfig | None = None  # a shelf that is not saved


class ConsoleItem(BaseModel):
    """An item, with every flag that could exclude it from a list."""

    item_id: str
    title: str | None
    categories: list[str]
    attributes: dict[str, Any]
    available: bool
    blocked: bool
    deleted: bool
    catalogued: bool
    known: bool  # to the catalogue, the model or the events
    learned: bool


class ConsoleProblem(BaseModel):
    code: str  # a `ProblemCode`, or "not_ready"
    detail: str


class ConsoleStatus(BaseModel):
    model_version: str | None
    problems: list[ConsoleProblem]
    damaged: bool  # the current model's files
    rolled_back: bool  # the current model came by a rollback
    plain_scores: bool


class ConsoleAccess(BaseModel):
    admin_key: bool  # whether one is set


class ConsoleUserEvent(BaseModel):
    item_id: str
    title: str | None
    type: str | None
    role: str
    timestamp: datetime | None


class ConsoleUser(BaseModel):
    count: int
    events: list[ConsoleUserEvent]  # the newest, newest first


class TimedTraffic(TrafficStats):
    clock: float  # seconds on the replica's own clock, when it read these totals
