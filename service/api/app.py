"""The FastAPI application: every route, and the OpenAPI document that describes them."""

from collections.abc import Sequence
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute

from nextitem.service.api.routes import (
    console,
    events,
    health,
    items,
    models,
    recommendations,
    segment,
    shelves,
    static_pages,
    stats,
    tokens,
    users,
)
from nextitem.service.api.schemas.common import ProblemDocument
from nextitem.service.worker import Worker

_ROUTE_MODULES = (
    events,
    segment,
    recommendations,
    shelves,
    items,
    users,
    tokens,
    health,
    models,
    stats,
    console,
    static_pages,  # last, because /console/{name} also matches the console's data routes
)
ROUTES = [
    route
    for module in _ROUTE_MODULES
    for route in module.router.routes
    if isinstance(route, APIRoute)
]

_DESCRIPTION = """Post your users' events, and get recommendations for each of them.

Ids are opaque strings, percent-encoded in paths; a JSON integer means its decimal string. Errors
are RFC 9457 problem documents. Once a key is set, an operation needs at least its `x-role`: `write`
(the write key), `user` (a token), `client` (the API key) or `admin` (the admin key).
"""


def create_app(worker: Worker, routes: Sequence[APIRoute]) -> FastAPI:
    app = FastAPI(
        title="nextitem",
        version=version("nextitem"),
        description=_DESCRIPTION,
        openapi_url=None,  # `static_pages` serves it, and a reference page that needs no CDN
        redirect_slashes=False,
        separate_input_output_schemas=False,  # generators fail on two schemas with one title
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for route in routes:
        route.operation_id = route.name
        app.router.routes.append(route)
    app.state.worker = worker
    app.state.get_openapi_document = cache(partial(_build_openapi_document, app))
    return app


def _build_openapi_document(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    components = document["components"]
    problem = ProblemDocument.model_json_schema(ref_template="#/components/schemas/{model}")
    components["schemas"] |= {**problem.pop("$defs"), "ProblemDocument": problem}
    for schema in components["schemas"].values():
        for property_schema in schema.get("properties", {}).values():
            _move_default_to_description(property_schema, property_schema)
    for path_item in document["paths"].values():
        for operation in path_item.values():
            for parameter in operation.get("parameters", ()):
                _move_default_to_description(parameter["schema"], parameter)
    components["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer"},
        "writeKey": {"type": "http", "scheme": "basic", "description": "The key as the user name."},
    }
    return document


def _move_default_to_description(schema: dict[str, Any], described: dict[str, Any]) -> None:
    """Generated clients send every published default, which would override a shelf's options."""
    default = schema.pop("default", None)
    if type(default) in (int, float, str) and default != "":
        described["description"] = f"{described.get('description', '')} Default: {default}.".strip()
