"""A filter: one condition on an item's field. It is data, never code."""

import re
import time
from typing import Literal, NamedTuple, cast

import numpy as np

from nextitem.limits import MAX_FILTER_LENGTH, MAX_FILTER_VALUES
from nextitem.model.arrays import Mask
from nextitem.model.data.amounts import parse_number
from nextitem.times import DAY, SECOND, UNTIMED, Times

Operator = Literal["=", "!=", "<", "<=", ">", ">="]

ORDERINGS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}

# The fields that are not attributes. Only `title` yields to an attribute of the same name.
CATEGORY_FIELD, AGE_FIELD, TITLE_FIELD = "category", "age_days", "title"

_FILTER_PATTERN = re.compile(r"([^=<>]*?)(!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_VALUE_PATTERN = re.compile(r"(?:^|\|)((?:\\.|[^|])*)", re.DOTALL)
_ESCAPE_PATTERN = re.compile(r"\\([\\|=<>])")


class Filter(NamedTuple):
    field: str  # an attribute, "category", "age_days" or "title"
    operator: Operator
    values: tuple[str, ...]  # alternatives


class InvalidRuleError(ValueError):
    """A rule that cannot be applied. The message is for the caller, in a 422 response."""


def parse_filter_expression(text: str) -> Filter:
    r"""Parse `FIELD OP VALUE`, where `a|b` is either value and `\|` is a literal bar."""
    if len(text) > MAX_FILTER_LENGTH:
        raise InvalidRuleError(f"A filter may have at most {MAX_FILTER_LENGTH:,} characters.")
    quoted_text = repr(text[:80])
    if not (match := _FILTER_PATTERN.fullmatch(text)):
        raise InvalidRuleError(
            f"{quoted_text} has no operator. Use =, !=, <, <=, > or >=, as in price<5."
        )
    field, operator, value_text = (part.strip() for part in match.groups())
    if not field:
        raise InvalidRuleError(f"{quoted_text} names no field. Write one first, as in price<5.")
    if value_text.startswith(("=", "<", ">")):
        raise InvalidRuleError(
            f"{quoted_text} has the operator {operator}{value_text[0]}. Use =, !=, <, <=, > or >=. "
            f"If the value starts with {value_text[0]}, put a backslash before it."
        )
    values = tuple(
        _ESCAPE_PATTERN.sub(r"\1", value).strip() for value in _VALUE_PATTERN.findall(value_text)
    )
    if not all(values):
        raise InvalidRuleError(f"{quoted_text} has an empty value.")
    if len(values) > MAX_FILTER_VALUES:
        raise InvalidRuleError(f"A filter may have at most {MAX_FILTER_VALUES} values.")
    if field == AGE_FIELD and any(parse_number(value) is None for value in values):
        raise InvalidRuleError(f"{quoted_text} needs a number of days, as in {AGE_FIELD}<30.")
    return Filter(field, cast(Operator, operator), values)


def compute_age_mask(age_filter: Filter, first_known_times: Times) -> Mask:
    """Return which items pass a filter on `age_days`. An `UNTIMED` item is infinitely old."""
    days = (time.time() * SECOND - first_known_times).clip(0) / DAY
    days[first_known_times == UNTIMED] = np.inf
    operator, bounds = age_filter.operator, list(map(float, age_filter.values))
    if operator not in ORDERINGS:
        return np.isin(np.floor(days), bounds, invert=operator == "!=")
    mask: Mask = ORDERINGS[operator](days, max(bounds) if "<" in operator else min(bounds))
    return mask
