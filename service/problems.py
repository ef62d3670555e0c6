"""Errors as RFC 9457 problem documents, whose `detail` names the field and how to correct it."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import orjson

MEDIA_TYPE = "application/problem+json"
MAX_REPORTED_ERRORS = 10  # in one response

# Replacements for pydantic's messages, by error type.
_MESSAGE_TEMPLATES = {
    "missing": "This field is required; add it",
    "extra_forbidden": "No such field; remove it or correct its spelling (see /docs)",
    "json_invalid": "The body is not valid JSON ({error}); send JSON in UTF-8",
    "too_long": "At most {max_length} entries fit in one request; send fewer",
}


class ProblemError(Exception):
    """An error response. `members` are added to its JSON body."""

    def __init__(
        self, status: int, detail: str, headers: Mapping[str, str] | None = None, **members: Any
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = dict(headers or {})
        self.members = members
        title = HTTPStatus(status).phrase
        self.body = orjson.dumps(
            {"type": "about:blank", "title": title, "status": status, "detail": detail, **members}
        )

    def with_location(self, location: str) -> ProblemError:
        """Return this error with `location`, the path of an enclosing object, before its fields."""
        members = dict(self.members)
        if "errors" in members:
            members["errors"] = [
                {**error, "field": f"{location}.{error['field']}"} for error in members["errors"]
            ]
        return ProblemError(self.status, f"{location}.{self.detail}", self.headers, **members)


def build_unavailable_error(cause: str) -> ProblemError:
    return ProblemError(503, f"{cause} Try again in a second.", {"retry-after": "1"})


def build_overload_error() -> ProblemError:
    return build_unavailable_error("Too many requests are in progress.")


def build_validation_error(field: str, message: str) -> ProblemError:
    return convert_validation_errors([{"type": "value_error", "loc": (field,), "msg": message}])


def convert_validation_errors(errors: Sequence[Mapping[str, Any]]) -> ProblemError:
    """Convert pydantic's errors to a 422. Input values are omitted: they may be huge or private."""
    field_errors = [_convert_error(error) for error in errors[:MAX_REPORTED_ERRORS]]
    first_error = field_errors[0]
    detail = f"{first_error['field']}: {first_error['message']}"
    # An unknown field is often a required one, misspelt.
    if unknown_fields := [
        field_error["field"]
        for field_error, error in zip(field_errors[1:], errors[1:], strict=False)
        if error["type"] == "extra_forbidden"
    ]:
        detail += f" Unknown fields: {', '.join(unknown_fields)}."
    index = {"index": first_error["index"]} if "index" in first_error else {}
    return ProblemError(422, detail, errors=field_errors, **index)


def _convert_error(error: Mapping[str, Any]) -> dict[str, Any]:
    location = () if error["type"] == "json_invalid" else error["loc"]
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:64]}" for key in location)
    template = _MESSAGE_TEMPLATES.get(error["type"])
    message = template.format_map(error.get("ctx", {})) if template else error["msg"]
    message = message.removeprefix("Value error, ")
    field_error = {
        "field": field.removeprefix(".") or "body",
        "message": message if message.endswith((".", "?")) else f"{message}.",
    }
    if location and isinstance(location[0], int):
        field_error["index"] = location[0]
    return field_error
