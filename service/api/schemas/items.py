"""Catalogue entries, and changes to them."""

from typing import Annotated, Any, NotRequired

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    model_validator,
    with_config,
)
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from nextitem.limits import MAX_ATTRIBUTES_BYTES, MAX_FILTERS, MAX_TITLE_LENGTH
from nextitem.service.api.schemas.common import build_example_config
from nextitem.service.validation import MAX_BATCH_SIZE, Categories, Id


def _validate_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    try:
        encoded = to_json(attributes)
        from_json(encoded, allow_inf_nan=False)  # also rejects excessive nesting
    except ValueError:
        raise ValueError("Give plain JSON: no NaN, and under 200 levels deep") from None
    if len(encoded) > MAX_ATTRIBUTES_BYTES:
        raise ValueError(f"Keep an item's attributes within {MAX_ATTRIBUTES_BYTES} bytes of JSON")
    return attributes


@with_config(ConfigDict(extra="forbid"))
class ItemUpdate(TypedDict):
    """Fields left out keep their values. Your own fields go in `attributes`."""

    item_id: Id
    title: NotRequired[Annotated[str, Field(max_length=MAX_TITLE_LENGTH)] | None]
    categories: NotRequired[Categories]
    available: NotRequired[StrictBool]
    blocked: NotRequired[StrictBool]
    attributes: NotRequired[Annotated[dict[str, Any], AfterValidator(_validate_attributes)]]


ItemUpdates = Annotated[list[ItemUpdate], Field(max_length=MAX_BATCH_SIZE, fail_fast=True)]


class ItemResponse(BaseModel):
    model_config = build_example_config(
        item_id="85123A",
        title="Lantern",
        categories=["Home"],
        available=True,
        blocked=False,
        attributes={"price": 12},
    )

    item_id: str
    title: str | None
    categories: list[str]
    available: bool
    blocked: bool = Field(description="Excluded from every list. No feed changes it.")
    attributes: dict[str, Any]


class ItemUpdateResponse(BaseModel):
    updated: int


class ItemSearchOptions(BaseModel, extra="forbid"):
    q: str = Field("", max_length=256, description="Words of a title or an id.")
    limit: int = Field(20, ge=1, le=1_000)
    cursor: str = Field("", max_length=4_096, description="The `cursor` of the previous page.")
    category: Categories = Field([], description="In any of these.")
    filter: list[str] = Field([], max_length=MAX_FILTERS, description="As on a list: `price<5`.")
    blocked: bool | None = Field(
        None, description="Only blocked items, deleted ones included, or only the others."
    )

    @model_validator(mode="before")
    @classmethod
    def _remove_cache_busters(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if not name.startswith("_")}


class UncataloguedItemResponse(BaseModel):
    """An id that only events or the model know."""

    item_id: str
    title: str | None


class ItemSearchResponse(BaseModel):
    items: list[ItemResponse | UncataloguedItemResponse]
    cursor: str | None = Field(description="Asks for the next page. Null on the last.")
    total: int | None = Field(description="How many match. Only the first page says.")


class CategorySummary(BaseModel):
    name: str
    items: int


class FieldSummary(BaseModel):
    name: str
    type: str = Field(description="`number`, `date` or `text`: that of most of its values.")
    items: int
    values: int = Field(description="How many distinct ones.")
    examples: list[str] = Field(description="Common texts, from a sample of the items.")


class CatalogueSummary(BaseModel):
    items: int
    blocked: int
    complete: bool = Field(description="Whether ids outside the catalogue are kept out of lists.")
    categories: list[CategorySummary] = Field(description="The 1,000 largest.")
    fields: list[FieldSummary] = Field(description="The 1,000 commonest attributes.")
