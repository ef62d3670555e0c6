"""The options of a recommendation list, shared by requests, shelves and exports."""

from functools import cached_property, lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from nextitem.limits import MAX_FILTERS, MAX_ID_LENGTH
from nextitem.model.data.histories import hash_item_ids
from nextitem.model.data.items import is_cost_field
from nextitem.model.item_index.filters import parse_filter_expression
from nextitem.model.ranking.query import Objective, SeenMode
from nextitem.service.serving.pagination import MAX_CURSOR_LENGTH
from nextitem.service.validation import Categories, Ids

MAX_K = 500
MAX_RESPONSE_FIELDS = 50

# Options with the same name and value in `Query`.
_PASSTHROUGH_OPTIONS = {
    "k",
    "seen",
    "objective",
    "weight_by",
    "weight",
    "personalization",
    "distinct",
    "diversity",
    "explore",
    "explain",
}

parse_filter = lru_cache(maxsize=256)(parse_filter_expression)


def _validate_filter(expression: str) -> str:
    parse_filter(expression)
    return expression


def _coerce_to_list(value: object) -> object:
    if value is None:  # Go and Java serialize an empty list as null
        return []
    return [value] if isinstance(value, str) else value


def split_field_names(value: object) -> object:
    """Split a comma-separated string. Other values are left for validation."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return _coerce_to_list(value)


def accept_single_value(list_type: Any) -> BeforeValidator:
    """Return a validator that also accepts one string, or null, in place of `list_type`."""
    return BeforeValidator(_coerce_to_list, json_schema_input_type=list_type | str | None)


FieldName = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
FieldNames = Annotated[list[FieldName], Field(max_length=MAX_RESPONSE_FIELDS, fail_fast=True)]
Filters = Annotated[
    list[Annotated[str, AfterValidator(_validate_filter)]],
    Field(max_length=MAX_FILTERS, fail_fast=True),
]


class ListOptions(BaseModel, frozen=True):
    """The options that both a request and a shelf can set."""

    k: int = Field(10, ge=1, le=MAX_K, description="The number of items.")
    category: Categories = Field([], description="Only items in any of these categories.")
    exclude: Ids = Field([], description="Items to leave out.")
    seen: SeenMode | None = Field(
        None,
        description="Exclude or include the items of the history, list `only` those, or list only "
        "the `purchased` ones. The default is learned from the data.",
    )
    objective: Objective = Field(
        "next", description="Rank by the user's `next` event, or by their next `purchase`."
    )
    weight_by: FieldName | None = Field(
        None, description="Multiply an item's odds by this numeric field, relative to its median."
    )
    weight: float = Field(0.5, ge=0, le=1, description="The exponent of `weight_by`.")
    personalization: float = Field(
        1, ge=0, le=1, description="With `candidates`: 0 keeps their order, and 1 ignores it."
    )
    filter: Filters = Field([], description="Conditions that must all hold, such as `price<5`.")
    distinct: FieldName | None = Field(
        None, description="At most one item for each value of this field."
    )
    diversity: float = Field(
        0, ge=0, le=1, description="Trades score for items unlike those already listed."
    )
    explore: float = Field(0, ge=0, le=1, description="The share of positions for new items.")
    fields: FieldNames = Field([], description="Attributes to add to each item: `price,image`.")
    explain: bool = Field(False, description="Add the reasons for each item.")

    @cached_property
    def query_fields(self) -> dict[str, Any]:
        """The options that were set explicitly, as keyword arguments of `Query`."""
        names = self.model_fields_set & _PASSTHROUGH_OPTIONS
        query_fields = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.category:
            query_fields["categories"] = tuple(self.category)
        if self.exclude:
            query_fields["exclude"] = hash_item_ids(self.exclude)
        if self.filter:
            query_fields["filters"] = tuple(map(parse_filter, self.filter))
        return query_fields

    @cached_property
    def cost_field(self) -> str | None:
        """The first cost field that `fields`, `distinct` or `filter` would reveal, if any."""
        filter_fields = [parse_filter(expression).field for expression in self.filter]
        names = [*self.fields, self.distinct or "", *filter_fields]
        return next(filter(is_cost_field, names), None)


class JsonListOptions(ListOptions, frozen=True, extra="forbid", strict=True):
    """`ListOptions` in a JSON document, where a list of one entry may be written as a string."""

    category: Annotated[Categories, accept_single_value(Categories)] = []
    exclude: Annotated[Ids, accept_single_value(Ids)] = []
    filter: Annotated[Filters, accept_single_value(Filters)] = []
    fields: Annotated[
        FieldNames,
        BeforeValidator(split_field_names, json_schema_input_type=FieldNames | str | None),
    ] = []


class RequestOptions(ListOptions, frozen=True):
    """The options of one request for a list."""

    shelf: str | None = Field(
        None, description="Apply this stored shelf, and count the list under its name."
    )
    cursor: str | None = Field(
        None, max_length=MAX_CURSOR_LENGTH, description="The `cursor` of the previous response."
    )
