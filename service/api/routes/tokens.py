"""The route that issues user tokens."""

import math
import time
from datetime import UTC, datetime

from fastapi import APIRouter

from nextitem.service.api.authentication import AccessLevel
from nextitem.service.api.routes.parameters import CurrentWorker, declare_access
from nextitem.service.api.schemas.tokens import TokenRequest, TokenResponse
from nextitem.service.api.tokens import sign_token

router = APIRouter(tags=["Access"])


@router.post("/tokens", **declare_access(AccessLevel.CLIENT))
async def create_token(worker: CurrentWorker, body: TokenRequest) -> TokenResponse:
    """A credential for one user's browser or app: it posts their events and gets their shelves."""
    expires_at = math.ceil(time.time()) + body.ttl_seconds
    return TokenResponse(
        token=sign_token(worker.settings, body.user_id, expires_at),
        expires_at=datetime.fromtimestamp(expires_at, UTC),
    )
