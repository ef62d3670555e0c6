"""The console's static files, the API reference and the OpenAPI document."""

import re
from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse

from nextitem.service.api.authentication import AccessLevel
from nextitem.service.api.routes.parameters import declare_access
from nextitem.service.problems import ProblemError

router = APIRouter(include_in_schema=False)

_CONSOLE_DIRECTORY = Path(__file__).parents[2] / "console"
_SWAGGER_DIRECTORY = Path(str(files("fastapi_swagger") / "resources"))
_STATIC_SUFFIXES = (".html", ".css", ".js", ".svg", ".png")
_STATIC_HEADERS = {
    # Item images are the console's only cross-origin requests.
    "content-security-policy": "default-src 'self'; img-src * data:; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}
_PATH_PREFIX_PATTERN = re.compile(r"(/[\w.~-]+)+")
_REFERENCE_HTML = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>nextitem API</title>
<link rel="icon" href="docs/favicon-32x32.png">
<link rel="stylesheet" href="docs/swagger-ui.css">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script src="docs/start.js"></script>
"""
_REFERENCE_SCRIPT = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null});'


def get_forwarded_prefix(request: Request) -> str:
    """Return the path prefix that a proxy has stripped, or "" if it names no valid one."""
    prefix = request.headers.get("x-forwarded-prefix", "").rstrip("/")
    return prefix if _PATH_PREFIX_PATTERN.fullmatch(prefix) else ""


def _serve_file(directory: Path, name: str) -> FileResponse:
    for path in directory.glob("*"):  # matching a listing rules out path traversal
        if path.name == name and path.suffix in _STATIC_SUFFIXES:
            return FileResponse(path, headers=_STATIC_HEADERS)
    raise ProblemError(404, "There is no such file.")


@router.get("/", **declare_access(AccessLevel.ANYONE))
def get_console_page() -> Response:
    return _serve_file(_CONSOLE_DIRECTORY, "index.html")


@router.get("/console/{name}", **declare_access(AccessLevel.ANYONE))
def get_console_file(name: str) -> Response:
    return _serve_file(_CONSOLE_DIRECTORY, name)


@router.get("/console/{directory}/{name}", **declare_access(AccessLevel.ANYONE))
def get_console_module(directory: str, name: str) -> Response:
    if directory not in ("vendor", "views"):
        raise ProblemError(404, "There is no such file.")
    return _serve_file(_CONSOLE_DIRECTORY / directory, name)


@router.get("/docs", **declare_access(AccessLevel.ANYONE))
async def get_reference_page() -> Response:
    return HTMLResponse(_REFERENCE_HTML, headers=_STATIC_HEADERS)


@router.get("/docs/{name}", **declare_access(AccessLevel.ANYONE))
def get_reference_file(name: str) -> Response:
    if name == "start.js":
        return Response(_REFERENCE_SCRIPT, headers=_STATIC_HEADERS, media_type="text/javascript")
    return _serve_file(_SWAGGER_DIRECTORY, name)


@router.get("/openapi.json", **declare_access(AccessLevel.ANYONE))
def get_openapi_document(request: Request) -> Response:
    # "." is relative to this document's URL, so it is right behind any proxy's prefix.
    server_url = get_forwarded_prefix(request) or "."
    return JSONResponse(
        {**request.app.state.get_openapi_document(), "servers": [{"url": server_url}]}
    )
