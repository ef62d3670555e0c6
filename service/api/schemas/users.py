"""A user's stored events, and merges."""

from datetime import datetime

from pydantic import BaseModel, Field

from nextitem.service.validation import Id


class MergeRequest(BaseModel, extra="forbid"):
    source: Id = Field(description="The id that gives up its events, such as an anonymous one.")
    target: Id = Field(description="The id that gains them.")


class MergeResponse(BaseModel):
    merged: int = Field(description="Events that the target gained.")


class StoredEvent(BaseModel):
    item_id: str | None = Field(description="Null in the refund of a whole order.")
    timestamp: datetime | None = Field(description="Null for a row imported without a time.")
    type: str | None
    event_id: str | None
    recommendation_id: str | None
    value: float | None
    order_id: str | None
    quantity: float | None = Field(description="Null in a refund of all units.")
    currency: str | None


class UserResponse(BaseModel):
    user_id: str
    events: list[StoredEvent] = Field(description="Oldest first.")
