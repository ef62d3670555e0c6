"""The fast path, for the routes that every page view calls.

A fast route is declared like any other, but returns its JSON as bytes. FastAPI documents it and
does not call it, because resolving its dependencies would cost as much as ranking a list.
"""

from collections.abc import Awaitable, Callable, Mapping
from inspect import signature
from typing import Any, NamedTuple, get_args

from fastapi import params

from nextitem.service.api.authentication import Caller
from nextitem.service.api.query_string import parse_query_options
from nextitem.service.worker import Worker


class FastRequest(NamedTuple):
    worker: Worker
    caller: Caller
    path_parameters: Mapping[str, str]  # percent-encoded
    query_string: bytes
    body: bytes


class ParameterResolver:
    """`Annotated` metadata: the function that computes this argument of a fast route."""

    def __init__(self, resolve: Callable[[FastRequest], Any]) -> None:
        self.resolve = resolve


FAST_HANDLERS: dict[Callable[..., Any], Callable[[FastRequest], Awaitable[bytes]]] = {}


def register_fast_route[Endpoint: Callable[..., Awaitable[bytes]]](endpoint: Endpoint) -> Endpoint:
    """Each parameter must be annotated with `Query()`, `Body()` or a `ParameterResolver`."""
    parameters = signature(endpoint).parameters.values()
    resolvers = [_build_resolver(parameter.annotation) for parameter in parameters]
    FAST_HANDLERS[endpoint] = lambda request: endpoint(*[resolve(request) for resolve in resolvers])
    return endpoint


def _build_resolver(annotation: Any) -> Callable[[FastRequest], Any]:
    model, *markers = get_args(annotation)
    for marker in reversed(markers):
        if isinstance(marker, ParameterResolver):
            return marker.resolve
        if isinstance(marker, params.Query):
            return lambda request: parse_query_options(model, request.query_string)
        if isinstance(marker, params.Body):
            return lambda request: model.model_validate_json(request.body)
    raise TypeError(f"A fast route cannot resolve a parameter of type {annotation}.")
