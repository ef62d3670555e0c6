"""Schema parts that many routes share: path ids, timestamps and the error document."""

from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, Field, PlainValidator

from nextitem.limits import MAX_ID_LENGTH
from nextitem.service.problems import build_validation_error
from nextitem.times import parse_event_timestamp

Timestamp = Annotated[
    int, PlainValidator(parse_event_timestamp, json_schema_input_type=float | str)
]


def decode_path_id(name: str, segment: str) -> str:
    """Decode the path parameter `name`. Routing uses the raw path, so an id may contain a slash."""
    try:
        identifier = unquote(segment, errors="strict")
    except UnicodeDecodeError:
        raise build_validation_error(name, "Percent-encode the id as UTF-8") from None
    if len(identifier) > MAX_ID_LENGTH:
        raise build_validation_error(name, f"Give an id of 1 to {MAX_ID_LENGTH} characters")
    return identifier


def build_example_config(**fields: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [fields]})


class FieldError(BaseModel):
    field: str
    message: str
    index: int | None = Field(None, description="The position in a batch, from 0.")


class ProblemDocument(BaseModel):
    model_config = build_example_config(
        type="about:blank",
        title="Unprocessable Entity",
        status=422,
        detail="[1].item_id: This field is required; add it.",
        index=1,
    )

    type: str
    title: str
    status: int
    detail: str
    index: int | None = Field(None, description="The first invalid position in a batch.")
    errors: list[FieldError] = []
