"""Bodies that belong to browser credentials: user tokens and the write key."""

from datetime import datetime

from pydantic import BaseModel, Field, field_validator

from nextitem.model.data.events import PLACEHOLDER_IDS
from nextitem.service.api.schemas.common import build_example_config
from nextitem.service.validation import Id

MAX_TTL_SECONDS = 30 * 24 * 3600


class TokenRequest(BaseModel, extra="forbid", strict=True):
    model_config = build_example_config(user_id="ada", ttl_seconds=3600)

    user_id: Id
    ttl_seconds: int = Field(3600, ge=1, le=MAX_TTL_SECONDS, description="The token's lifetime.")

    @field_validator("user_id")
    @classmethod
    def _reject_placeholder(cls, user_id: str) -> str:
        if user_id in PLACEHOLDER_IDS:
            raise ValueError(f"{user_id!r} is JavaScript's string for a missing id")
        return user_id


class TokenResponse(BaseModel):
    token: str = Field(description="Send it as a bearer key, or as an SDK's write key.")
    expires_at: datetime


class WriteKeyResponse(BaseModel, extra="forbid"):
    """The response to events that were sent with the write key, which reveals no counts."""

    success: bool
