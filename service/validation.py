"""Pydantic types for ids, shared by the HTTP schemas and the list options."""

from typing import Annotated

from pydantic import Field, GetPydanticSchema, WithJsonSchema
from pydantic_core import core_schema

from nextitem.limits import MAX_CATEGORIES, MAX_ID_LENGTH

MAX_BATCH_SIZE = 10_000  # events, items, or the ids in `history` or `exclude`

# Composed from core schemas, so that validating a string id never calls into Python.
_ID_SCHEMA = core_schema.union_schema(
    [
        core_schema.str_schema(strict=True, min_length=1, max_length=MAX_ID_LENGTH),
        core_schema.no_info_after_validator_function(
            str,
            core_schema.int_schema(
                strict=True, gt=-(10 ** (MAX_ID_LENGTH - 1)), lt=10**MAX_ID_LENGTH
            ),
        ),
    ],
    mode="left_to_right",
    custom_error_type="id",
    custom_error_message=f"Give a string of 1 to {MAX_ID_LENGTH} characters, or an integer",
)
_ID_JSON_SCHEMA = {
    "anyOf": [{"type": "string", "minLength": 1, "maxLength": MAX_ID_LENGTH}, {"type": "integer"}]
}

Id = Annotated[str, GetPydanticSchema(lambda *_: _ID_SCHEMA), WithJsonSchema(_ID_JSON_SCHEMA)]
Ids = Annotated[list[Id], Field(max_length=MAX_BATCH_SIZE, fail_fast=True)]
Categories = Annotated[list[Id], Field(max_length=MAX_CATEGORIES, fail_fast=True)]
