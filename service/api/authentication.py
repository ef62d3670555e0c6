"""Authentication by key or user token and, when no key is set, protection from remote callers."""

import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from hmac import compare_digest
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

import orjson

from nextitem.service.api.tokens import TOKEN_PREFIX, verify_token
from nextitem.service.problems import ProblemError
from nextitem.service.settings import Settings

Headers = Mapping[bytes, bytes]

# Public DNS cannot resolve these suffixes, so DNS rebinding cannot use them.
_PRIVATE_HOST_SUFFIXES = (".internal", ".local", ".svc")
_PROXY_HEADERS = frozenset(
    {b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip"}
)
_WRITE_KEY_PATTERN = re.compile(rb'"writeKey"\s*:\s*("(?:[^"\\]|\\.){1,2048}+")')


class AccessLevel(IntEnum):
    """Each level can call the routes of the lower ones. The names are published as `x-role`."""

    ANYONE = 0
    WRITE = 1  # NEXTITEM_WRITE_KEY
    USER = 2  # a user token
    CLIENT = 3  # NEXTITEM_API_KEY
    ADMIN = 4  # NEXTITEM_ADMIN_KEY, or any local caller if no key is set


class Caller(NamedTuple):
    access_level: AccessLevel
    user_id: str | None = None  # only with a user token


UNAUTHENTICATED_CALLER = Caller(AccessLevel.ANYONE)
_LOCAL_CALLER = Caller(AccessLevel.ADMIN)
_CREDENTIAL_NAMES = {
    AccessLevel.USER: "a user token or the key set as NEXTITEM_API_KEY",
    AccessLevel.CLIENT: "the key set as NEXTITEM_API_KEY",
    AccessLevel.ADMIN: "the key set as NEXTITEM_ADMIN_KEY",
}


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        keys = {
            AccessLevel.ADMIN: settings.admin_key,
            AccessLevel.CLIENT: settings.api_key,
            AccessLevel.WRITE: settings.write_key,
        }
        self._callers_by_key = [(key.encode(), Caller(level)) for level, key in keys.items() if key]
        self.has_keys = bool(self._callers_by_key)
        # With the write key alone, there is no secret that could have signed a token.
        self._accepts_tokens = bool(settings.api_key or settings.admin_key) or not self.has_keys
        self._origins = {origin.encode() for origin in settings.cors_origins}
        self._settings = settings
        self._is_allowed_host = lru_cache(maxsize=64)(self._check_host)

    def authenticate(
        self, headers: Headers, credential: bytes, required_level: AccessLevel
    ) -> Caller:
        """Identify the caller.

        Args:
            headers: The request's headers, with lower-case names.
            credential: The key or token that the request has, or an empty value.
            required_level: The lowest level that may call the route.

        Raises:
            ProblemError: 401 for an invalid credential, and 403 for an insufficient one.
        """
        if not self.has_keys:
            self._reject_remote_request(headers, required_level)
            if not credential.startswith(TOKEN_PREFIX):
                return _LOCAL_CALLER
        if required_level is AccessLevel.ANYONE:
            return UNAUTHENTICATED_CALLER
        caller = self._identify_caller(credential)
        if caller.access_level < required_level:
            raise ProblemError(
                403, f"Authorization: This needs {_CREDENTIAL_NAMES[required_level]}."
            )
        return caller

    def allows_origin(self, origin: bytes) -> bool:
        return origin in self._origins or b"*" in self._origins

    def _identify_caller(self, credential: bytes) -> Caller:
        for key, caller in self._callers_by_key:
            if compare_digest(credential, key):
                return caller
        if not (self._accepts_tokens and credential.startswith(TOKEN_PREFIX)):
            cause = "The key is missing or wrong. Send it as a bearer key, or as an SDK's write key"
        elif (user_id := verify_token(self._settings, credential)) is not None:
            return Caller(AccessLevel.USER, user_id)
        else:
            cause = "The token has expired or is invalid. Get a new one from POST /tokens"
        raise ProblemError(401, f"Authorization: {cause}.", {"www-authenticate": "Bearer"})

    def _reject_remote_request(self, headers: Headers, required_level: AccessLevel) -> None:
        is_public_route = required_level is AccessLevel.ANYONE
        if not (is_public_route or _PROXY_HEADERS.isdisjoint(headers)):
            raise ProblemError(
                403,
                "Authorization: With no key set, the service rejects requests from a proxy. "
                "Set NEXTITEM_API_KEY and NEXTITEM_ADMIN_KEY.",
            )
        host = headers.get(b"host", b"localhost")
        if not self._is_allowed_host(host):
            raise ProblemError(
                403,
                "Host: With no key set, the service accepts only local host names. "
                "Set NEXTITEM_API_KEY, or add this name to NEXTITEM_ALLOWED_HOSTS.",
            )
        if (origin := headers.get(b"origin")) is not None:
            if origin.partition(b"://")[2] == host or self.allows_origin(origin):
                return
        elif is_public_route or b"-site" not in headers.get(b"sec-fetch-site", b""):
            return  # a link to the console is harmless; a script or image tag on the API is not
        raise ProblemError(
            403,
            "Origin: With no key set, the service rejects cross-origin requests. "
            "Call it from your server, or add the origin to NEXTITEM_CORS_ORIGINS.",
        )

    def _check_host(self, host: bytes) -> bool:
        """Block DNS rebinding, in which a page sends its own domain as the `Host` header."""
        try:
            hostname = (urlsplit(b"//" + host).hostname or b"").decode()
        except ValueError:
            return False
        if hostname in self._settings.allowed_hosts or f".{hostname}".endswith(".localhost"):
            return True
        if self._settings.allow_no_key and (
            "." not in hostname or hostname.endswith(_PRIVATE_HOST_SUFFIXES)
        ):
            return True
        try:
            ip_address(hostname)
        except ValueError:
            return False
        return True


def read_header_credential(headers: Headers, allows_basic: bool) -> bytes:
    """Return the key or token in `Authorization`, or an empty value.

    Only Segment's routes allow Basic authentication, because browsers store and resend it.
    """
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    if allows_basic and scheme.lower() == b"basic":
        with suppress(ValueError):
            return b64decode(value).removesuffix(b":")  # no password; the key may have a colon
    return b""


def read_body_credential(body: bytes) -> bytes:
    """Return the body's `writeKey`, without parsing the JSON of an unauthenticated caller."""
    if match := _WRITE_KEY_PATTERN.search(body):
        with suppress(orjson.JSONDecodeError):
            return str(orjson.loads(match[1])).encode()
    return b""
