"""The response of `GET /activity`."""

from datetime import datetime

from pydantic import BaseModel, Field

from nextitem.service.health import ProblemCode


class ActivityProblem(BaseModel):
    code: ProblemCode
    detail: str


class ArrivedEvent(BaseModel):
    user_id: str
    item_id: str
    type: str | None
    role: str
    timestamp: datetime
    received: datetime
    value: float | None
    in_catalogue: bool


class TypeCount(BaseModel):
    type: str | None
    role: str
    count: int
    known: bool = Field(description="False if its role was inferred from its name.")


class Rejection(BaseModel):
    method: str
    route: str
    status: int = Field(description="200 for one invalid message in a Segment batch.")
    detail: str
    count: int
    time: datetime = Field(description="Of the latest occurrence.")


class ActivityWarning(BaseModel):
    """Part of an accepted request had no effect."""

    code: str = Field(description="`missing_product`, `order_conflict` or `not_anonymous`.")
    detail: str
    count: int
    time: datetime = Field(description="Of the latest occurrence.")


class MissingItem(BaseModel):
    item_id: str
    count: int


class Activity(BaseModel):
    since: datetime = Field(description="Counts start here: at the start of yesterday, in UTC.")
    last_event: datetime | None = Field(description="When the first of `events` arrived.")
    problems: list[ActivityProblem] = Field(description="This replica's, as in `/readyz`.")
    stored: int
    duplicates: int
    conflicts: int = Field(description="Order lines that came again with another total.")
    suppressed: int = Field(description="Events from before their user's erasure.")
    too_old: int
    without_product: int = Field(description="Segment calls that named no product.")
    not_in_catalogue: int = Field(
        description="Stored events whose item is still missing. 0 while there is no catalogue."
    )
    events: list[ArrivedEvent] = Field(description="The last 50 to arrive, the latest first.")
    types: list[TypeCount] = Field(description="The most frequent first.")
    rejected: list[Rejection] = Field(description="The last 50 causes, the latest first.")
    warnings: list[ActivityWarning] = Field(description="The last 50 causes, the latest first.")
    missing_items: list[MissingItem] = Field(description="The 50 most frequent ids.")
