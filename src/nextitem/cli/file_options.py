"""The options of every command that reads event or item files."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

FILE_OPTIONS: dict[str, tuple[Any, str | None, str]] = {  # type, metavar and help
    "user_column": (str, "COLUMN", "The user. A column is a name, a dotted path or a position."),
    "item_column": (str, "COLUMN", "The event's item, such as 2 or properties.product_id."),
    "time_column": (str, "COLUMN", "The time. 'none' keeps row order."),
    "type_column": (str, "COLUMN", "The event's type. 'none' leaves it unread."),
    "value_column": (str, "COLUMN", "The money that the event brought, or 'none'."),
    "rating_column": (str, "COLUMN", "The rating, or 'none'. A low one is a dislike."),
    "rating_scale": (int, "NUMBER", "The highest possible rating, if the file does not show it."),
    "event_type": (str, "TYPE", "The type of rows that have none, such as purchase."),
    "sql": (str, "QUERY", "A DuckDB query over the event files, which are the table `input`."),
    "id_column": (str, "COLUMN", "In --items: the id."),
    "title_column": (str, "COLUMN", "In --items: the title, or 'none'."),
    "category_column": (str, "COLUMN", "In --items: the categories, or 'none'."),
    "category_separator": (str, "TEXT", "In --items: what separates categories, or 'none'."),
    "available_column": (str, "COLUMN", "In --items: whether it may be listed, or 'none'."),
    "items_sql": (str, "QUERY", "A DuckDB query over --items, which is the table `input`."),
    "accept_unread": (bool, None, "Ask nothing about unread columns or unknown types."),
    "separator": (str, "TEXT", "What separates cells, such as ';', '::', tab or space."),
    "header": (bool, None, "Whether the first row names the columns."),
    "encoding": (str, "NAME", "The text encoding, if it is not UTF-8."),
    "timezone": (str, "ZONE", "The zone of times that state none, if not UTC: Europe/Paris..."),
    "date_order": (Literal["dmy", "mdy"], None, "Day first or month first in 01/02/2024."),
}


def with_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer these options in place of the command's `file_options` parameter."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        from nextitem.importers import FileOptions

        values = {name: arguments.pop(name) for name in FILE_OPTIONS}
        explicit_values = {name: value for name, value in values.items() if value is not None}
        command(**arguments, file_options=FileOptions(**explicit_values))

    signature = inspect.signature(command, annotation_format=Format.FORWARDREF)
    parameters = [p for p in signature.parameters.values() if p.name != "file_options"]
    for name, (value_type, metavar, help_text) in FILE_OPTIONS.items():
        flags = ["--accept-unread"] if name == "accept_unread" else []  # it has no negative form
        minimum = 1 if value_type is int else None
        option = typer.Option(*flags, metavar=metavar, help=help_text, min=minimum)
        annotation: Any = Annotated[value_type | None, option]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
