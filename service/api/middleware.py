"""The ASGI entry point: CORS, authentication, admission control, error responses and metrics."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from copy import copy
from functools import partial
from time import perf_counter
from urllib.parse import parse_qs, unquote_to_bytes

from fastapi.exceptions import RequestValidationError
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nextitem.service import problems
from nextitem.service.api.admission import (
    MAX_BODY_BYTES,
    MAX_BROWSER_BODY_BYTES,
    AdmissionController,
    check_body_size,
)
from nextitem.service.api.app import ROUTES, create_app
from nextitem.service.api.authentication import (
    UNAUTHENTICATED_CALLER,
    AccessLevel,
    Authenticator,
    Caller,
    read_body_credential,
    read_header_credential,
)
from nextitem.service.api.query_string import list_query_parameters, parse_query_string
from nextitem.service.api.routes.fast_path import FAST_HANDLERS, FastRequest
from nextitem.service.problems import ProblemError
from nextitem.service.storage import RedisUnavailableError
from nextitem.service.worker import Worker

log = logging.getLogger(__name__)

HeaderList = list[tuple[bytes, bytes]]

_JSON_HEADER = (b"content-type", b"application/json")
_NO_STORE_HEADER = (b"cache-control", b"no-store")
_BODY_HEADER_NAMES = (b"content-type", b"content-encoding", b"content-length")
_PREFLIGHT_HEADERS = [
    (b"access-control-allow-methods", b"GET, POST, PUT, PATCH, DELETE"),
    (b"access-control-allow-headers", b"authorization, content-type, *"),
    (b"access-control-max-age", b"3600"),
]
_BROWSER_LEVELS = (AccessLevel.WRITE, AccessLevel.USER)  # their credentials are visible in pages
_MAX_VALIDATION_ERRORS = 1_000  # listing one error takes about 1 KB of memory
_CLIENT_CLOSED_STATUS = 499  # nginx's status for a disconnect before the response


class RequestMiddleware:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._authenticator = Authenticator(worker.settings)
        self._admission = AdmissionController(worker.settings.max_pending)
        routes = [self._wrap_route(route) for route in ROUTES]
        self._app = create_app(worker, routes)
        # The router is called without FastAPI's exception handlers: `_convert_error` does that job.
        self._router = GZipMiddleware(
            AsyncExitStackMiddleware(self._app.router), minimum_size=2048, compresslevel=1
        )
        self._fast_routes_by_method: dict[str, list[APIRoute]] = defaultdict(list)
        for route in routes:
            if route.endpoint in FAST_HANDLERS:
                for method in route.methods or ():
                    self._fast_routes_by_method[method].append(route)
        # Unless NEXTITEM_CORS_ORIGINS lists them, any origin may use a write key or a token.
        allows_any_origin = self._authenticator.has_keys and not worker.settings.cors_origins
        self._any_origin_patterns = [
            route.path_regex
            for route in routes
            if allows_any_origin and _get_required_level(route) in _BROWSER_LEVELS
        ]
        self._route_segments = {segment for route in routes for segment in route.path.split("/")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = perf_counter()
        method = scope["method"]
        path = scope["path"] = scope["raw_path"].decode()  # %2F in an id must not split the path
        headers = scope["header_values"] = dict(scope["headers"])
        if (origin := headers.get(b"origin")) and self._allows_origin(origin, path):
            send = partial(_send_with_cors_headers, origin, send)
            if method == "OPTIONS":
                return await _send_response(scope, send, 204, [*_PREFLIGHT_HEADERS], b"")
        try:
            for route in self._fast_routes_by_method.get(method, ()):
                if match := route.path_regex.match(path):
                    scope["route"], scope["path_params"] = route, match.groupdict()
                    await route.app(scope, receive, send)
                    break
            else:
                scope["app"] = self._app
                await self._router(scope, receive, partial(_send_and_record_status, scope, send))
        except Exception as error:
            if "status" in scope:  # the response has started, so the server must abort it
                raise
            await self._send_problem(scope, send, _convert_error(error, scope))
        labels = _get_route_labels(scope) or ("other", "other")
        status = scope.get("status", _CLIENT_CLOSED_STATUS)
        self._worker.metrics.record_request(*labels, status, perf_counter() - start_time)

    def _allows_origin(self, origin: bytes, path: str) -> bool:
        return self._authenticator.allows_origin(origin) or any(
            pattern.match(path) for pattern in self._any_origin_patterns
        )

    def _wrap_route(self, route: APIRoute) -> APIRoute:
        """Return a copy of `route` that authenticates and admits a request before parsing it."""
        worker, admission = self._worker, self._admission
        authenticate = self._authenticator.authenticate
        required_level = _get_required_level(route)
        write_key_location = (route.openapi_extra or {}).get("x-write-key")
        fast_handler, fastapi_handler = FAST_HANDLERS.get(route.endpoint), route.app
        query_parameters = list_query_parameters(route)
        is_web_page = required_level is AccessLevel.ANYONE and not route.include_in_schema
        is_list_route = fast_handler is not None and bool(query_parameters)  # it parses its own
        checks_query = not (is_web_page or is_list_route or write_key_location == "url")
        # These have no body and must respond under overload, so they reserve nothing.
        skips_admission = required_level is AccessLevel.ANYONE or route.path == "/metrics"

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            headers = scope["header_values"]
            is_key_in_body = write_key_location == "request" and b"authorization" not in headers
            if is_key_in_body:
                caller = UNAUTHENTICATED_CALLER
            elif write_key_location == "url":
                caller = self._authenticate_url(scope, required_level)
            else:
                credential = read_header_credential(headers, write_key_location is not None)
                caller = authenticate(headers, credential, required_level)
            if checks_query and scope["query_string"]:
                parse_query_string(scope["query_string"], query_parameters)
            if skips_admission:
                return await _call_fastapi(fastapi_handler, scope, receive, send, caller, b"")

            reservation = admission.reserve(caller.access_level >= AccessLevel.CLIENT)
            try:
                body = b""
                if scope["method"] in ("POST", "PUT", "PATCH"):
                    max_bytes = _get_body_limit(caller)
                    body = await admission.read_body(reservation, headers, receive, max_bytes)
                if is_key_in_body:
                    caller = authenticate(headers, read_body_credential(body), required_level)
                    check_body_size(len(body), _get_body_limit(caller))
                if fast_handler is None:
                    return await _call_fastapi(fastapi_handler, scope, receive, send, caller, body)
                response_body = await fast_handler(
                    FastRequest(worker, caller, scope["path_params"], scope["query_string"], body)
                )
            finally:
                admission.release(reservation)
            is_simple = "state" in scope and scope["method"] != "HEAD" and b"origin" not in headers
            if is_simple and scope["state"]["connection"].write_json(scope, response_body):
                scope["status"] = 200
            else:
                length_header = (b"content-length", b"%d" % len(response_body))
                response_headers = [_JSON_HEADER, _NO_STORE_HEADER, length_header]
                await _send_response(scope, send, 200, response_headers, response_body)

        wrapped_route = copy(route)
        wrapped_route.app = handle_request
        return wrapped_route

    def _authenticate_url(self, scope: Scope, required_level: AccessLevel) -> Caller:
        """Authenticate a browser SDK, which puts its write key in the URL."""
        if "write_key" in scope["path_params"]:
            credential = unquote_to_bytes(scope["path_params"]["write_key"])
        else:
            query = parse_qs(scope["query_string"].decode("latin-1"))
            credential = query.get("writeKey", [""])[0].encode()
        authenticator = self._authenticator
        caller = authenticator.authenticate(scope["header_values"], credential, required_level)
        if authenticator.has_keys and caller.access_level not in _BROWSER_LEVELS:
            raise ProblemError(
                403,
                "writeKey: This key reads every user's lists, so it must not be in a browser. "
                "Use NEXTITEM_WRITE_KEY or a user token.",
            )
        return caller

    async def _send_problem(self, scope: Scope, send: Send, problem: ProblemError) -> None:
        if _is_integration_request(scope):
            method, path = _get_route_labels(scope) or (scope["method"], self._redact_path(scope))
            self._worker.activity.record_rejection(method, path, problem.status, problem.detail)
        headers = {"content-type": problems.MEDIA_TYPE, "content-length": str(len(problem.body))}
        await _send_response(
            scope, send, problem.status, _encode_headers(headers | problem.headers), problem.body
        )

    def _redact_path(self, scope: Scope) -> str:
        """Mask the segments after the first that no route has, since they may be user ids."""
        first_segment, *segments = scope["path"].removeprefix("/").split("/")[:5]
        redacted = [segment if segment in self._route_segments else "*" for segment in segments]
        return "/".join(["", first_segment[:64], *redacted])


def _get_required_level(route: APIRoute) -> AccessLevel:
    return AccessLevel[(route.openapi_extra or {})["x-role"].upper()]


def _get_body_limit(caller: Caller) -> int:
    return MAX_BROWSER_BODY_BYTES if caller.access_level in _BROWSER_LEVELS else MAX_BODY_BYTES


async def _call_fastapi(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send, caller: Caller, body: bytes
) -> None:
    """Pass `body` as uncompressed JSON, whatever its headers said: `curl -d` declares a form."""
    pending_messages: list[Message] = [{"type": "http.request", "body": body}]

    async def replay_body() -> Message:
        return pending_messages.pop() if pending_messages else await receive()

    headers = [header for header in scope["headers"] if header[0] not in _BODY_HEADER_NAMES]
    await app({**scope, "headers": [*headers, _JSON_HEADER], "caller": caller}, replay_body, send)


async def _send_response(
    scope: Scope, send: Send, status: int, headers: HeaderList, body: bytes
) -> None:
    scope["status"] = status
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _send_and_record_status(scope: Scope, send: Send, message: Message) -> None:
    """Record the status of FastAPI's response, and make `no-store` its default cache policy."""
    if message["type"] == "http.response.start":
        scope["status"] = message["status"]
        if all(name != b"cache-control" for name, _ in message["headers"]):
            message["headers"] = [*message["headers"], _NO_STORE_HEADER]
    await send(message)


async def _send_with_cors_headers(origin: bytes, send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        message["headers"] = [
            *message["headers"],
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", b"etag, retry-after"),
            (b"vary", b"origin"),
        ]
    await send(message)


def _get_route_labels(scope: Scope) -> tuple[str, str] | None:
    """Return the method and the path template, or None if no route takes this request."""
    route = scope.get("route")
    if route and (scope["method"] in route.methods or scope["method"] == "HEAD"):
        return scope["method"], route.path
    return None


def _is_integration_request(scope: Scope) -> bool:
    """Exclude the console, health probes and favicon requests from the activity log."""
    if b"x-nextitem-console" in scope["header_values"]:
        return False
    if route := scope.get("route"):
        return _get_required_level(route) is not AccessLevel.ANYONE
    return bool(scope["path"] != "/favicon.ico")


def _convert_error(error: Exception, scope: Scope) -> ProblemError:
    if isinstance(error, ProblemError):
        return error
    if isinstance(error, RequestValidationError):
        error.__traceback__ = None  # breaks a reference cycle that holds the parsed body
        return problems.convert_validation_errors(
            [{**details, "loc": details["loc"][1:]} for details in error.errors()]
        )
    if isinstance(error, ValidationError):
        if error.error_count() > _MAX_VALIDATION_ERRORS:
            return problems.build_validation_error(
                "body", "Most of its fields are unknown; see /docs"
            )
        return problems.convert_validation_errors(
            error.errors(include_url=False, include_input=False)
        )
    if isinstance(error, RedisUnavailableError):
        return problems.build_unavailable_error(str(error))
    if isinstance(error, HTTPException):
        return _convert_http_exception(error, scope)
    log.error("Unhandled exception in a request.", exc_info=error)
    return ProblemError(500, "Internal error. The service's log has the traceback.")


def _convert_http_exception(error: HTTPException, scope: Scope) -> ProblemError:
    if error.status_code == 400:
        return problems.build_validation_error("body", "Send JSON in UTF-8")
    if error.status_code == 404:
        return ProblemError(
            404, "There is no such route; see /docs. Percent-encode a slash in an id as %2F."
        )
    if error.status_code == 405:  # FastAPI lists only the methods of the path's first route
        routes = [route for route in ROUTES if route.path == scope["route"].path]
        methods = {method for route in routes for method in route.methods or ()}
        allowed_methods = ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))
        return ProblemError(405, f"This path takes {allowed_methods}.", {"allow": allowed_methods})
    return ProblemError(error.status_code, error.detail, error.headers)


def _encode_headers(headers: Mapping[str, str]) -> HeaderList:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
