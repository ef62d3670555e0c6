"""Strict query strings: an unknown or ambiguous parameter gets 422, and is never ignored."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any, get_args, get_origin
from urllib.parse import parse_qsl

from fastapi import params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute

from nextitem.service.problems import build_validation_error
from nextitem.service.serving.options import RequestOptions, split_field_names
from nextitem.service.validation import MAX_BATCH_SIZE

_LIST_OPTION_HINTS = {
    "history": "Send it in the body of POST /recommend",
    "candidates": "Send it in the body of POST /recommend",
    "together": "Send it in the body of POST /recommend, or call GET /together?item=...",
    "item": "It belongs to GET /together",
    "user_id": "Put the user in the path only",
    **dict.fromkeys(("pins", "boosts"), "Store them with PUT /shelves/{name}, and give shelf=NAME"),
    **dict.fromkeys(("limit", "n", "count", "size", "num"), "No such option; write k"),
}


def parse_query_string(
    query_string: bytes, is_repeatable: Mapping[str, bool], hints: Mapping[str, str] = {}
) -> dict[str, Any]:
    """Return each parameter's value, or its list of values if it is repeatable.

    Args:
        query_string: Percent-encoded UTF-8. Names that start with `_` are ignored.
        is_repeatable: For each valid name, whether it takes several values.
        hints: Error messages for invalid names that callers are likely to send.

    Raises:
        ProblemError: 422 for an unknown name, or for two values where one is allowed.
    """
    try:
        pairs = parse_qsl(
            query_string.decode(),
            keep_blank_values=True,
            errors="strict",
            max_num_fields=MAX_BATCH_SIZE,
        )
    except ValueError:
        raise build_validation_error("query", "Percent-encode the query as UTF-8") from None
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name not in is_repeatable:
            if not name.startswith("_"):  # such as a cache buster
                raise build_validation_error(
                    name, hints.get(name) or _suggest_parameter(name, is_repeatable)
                )
        elif is_repeatable[name]:
            values.setdefault(name, []).append(value)
        elif values.setdefault(name, value) != value:
            raise build_validation_error(name, "Give one value; this option is not repeatable")
    return values


def list_query_parameters(route: APIRoute) -> dict[str, bool]:
    """Return the name of each query parameter of `route`, and whether it is repeatable."""
    return {
        field.alias: _is_list_type(field.field_info.annotation)
        for field in get_flat_params(route.dependant)
        # The fields of a query model have no location of their own.
        if getattr(field.field_info, "in_", params.ParamTypes.query) is params.ParamTypes.query
    }


@lru_cache(maxsize=256)  # a site sends the same few query strings
def parse_query_options(model: type[RequestOptions], query_string: bytes) -> RequestOptions:
    """Parse and validate the query string of a list route."""
    values = parse_query_string(query_string, _get_repeatable_options(model), _LIST_OPTION_HINTS)
    if "fields" in values:
        values["fields"] = split_field_names(",".join(values["fields"]))
    return model.model_validate(values)


@cache
def _get_repeatable_options(model: type[RequestOptions]) -> dict[str, bool]:
    return {name: _is_list_type(field.annotation) for name, field in model.model_fields.items()}


def _is_list_type(annotation: Any) -> bool:
    return get_origin(annotation) is list or any(map(_is_list_type, get_args(annotation)))


def _suggest_parameter(name: str, valid_names: Collection[str]) -> str:
    if not valid_names:
        return "This route takes no query parameters. Put it in the body, or leave it out"
    if matches := get_close_matches(name[:64].lower(), valid_names, n=1, cutoff=0.6):
        return f"No such option; write {matches[0]}"
    filter_hint = " Write a condition as in filter=price<5." if "filter" in valid_names else ""
    return f"No such option.{filter_hint} The options are {', '.join(valid_names)}"
