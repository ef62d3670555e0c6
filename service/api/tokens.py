"""User tokens: a user id and an expiry time, signed with HMAC-SHA256. Nothing is stored."""

import hmac
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from functools import cache
from hashlib import scrypt

from nextitem.service.settings import Settings

TOKEN_PREFIX = b"nit1."


def sign_token(settings: Settings, user_id: str, expires_at: int) -> str:
    """Return a token that is valid until `expires_at`, in Unix seconds. It is safe in a URL."""
    payload = b"%b%b.%d" % (TOKEN_PREFIX, _encode_base64(user_id.encode()), expires_at)
    return (b"%b.%b" % (payload, _compute_signature(settings, payload))).decode()


def verify_token(settings: Settings, token: bytes) -> str | None:
    """Return the token's user id, or None if its signature is wrong or it has expired."""
    payload, _, signature = token.rpartition(b".")
    if not hmac.compare_digest(signature, _compute_signature(settings, payload)):
        return None
    encoded_user_id, _, expires_at = payload.removeprefix(TOKEN_PREFIX).partition(b".")
    if int(expires_at) <= time.time():
        return None
    return urlsafe_b64decode(encoded_user_id + b"==").decode()


def _compute_signature(settings: Settings, payload: bytes) -> bytes:
    signing_key = _derive_signing_key(settings.api_key or settings.admin_key or "")
    return _encode_base64(hmac.digest(signing_key, payload, "sha256"))


@cache
def _derive_signing_key(secret: str) -> bytes:
    # Any visitor has a token, and could use a fast hash to guess a weak API key offline.
    return scrypt(secret.encode(), salt=b"nextitem token", n=2**14, r=8, p=1)


def _encode_base64(data: bytes) -> bytes:
    return urlsafe_b64encode(data).rstrip(b"=")
