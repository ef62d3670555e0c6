"""What the importer is told besides the files, and the error that asks for more."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal

from nextitem.errors import UserError

Choice = tuple[str, str]  # an option, and its sample values or its effect


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """A column is a name, a dotted path, a position from 1, or "none"."""

    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    type_column: str | None = None
    value_column: str | None = None
    rating_column: str | None = None
    rating_scale: int | None = None
    event_type: str | None = None
    sql: str | None = None
    id_column: str | None = None
    title_column: str | None = None
    category_column: str | None = None
    available_column: str | None = None
    category_separator: str | None = None
    items_sql: str | None = None
    accept_unread: bool = False
    separator: str | None = None
    header: bool | None = None
    encoding: str = "utf-8"
    timezone: str = "UTC"
    date_order: Literal["dmy", "mdy"] | None = None

    def get_column(self, role: str) -> str | None:
        """Return the value of `--<role>-column`, or None if it is unset or there is none."""
        return getattr(self, f"{role}_column", None)

    def to_arguments(self) -> list[str]:
        """Return the options that differ from their defaults, as command-line arguments."""
        arguments = []
        for name, value in vars(self).items():
            if value != getattr(FileOptions, name):
                flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
                arguments += [flag] if isinstance(value, bool) else [flag, str(value)]
        return arguments


@dataclass(frozen=True)
class StoreLookups:
    """What earlier imports left in the store. Each is called only if a file needs it."""

    get_properties: Callable[[], Mapping[str, str]] = dict
    get_event_item_ids: Callable[[], Set[str]] = frozenset
    get_catalogue_ids: Callable[[], Set[str]] = frozenset
    # For these user ids, the user id, item id and time of each stored dislike.
    find_dislikes: Callable[[Sequence[str]], list[tuple[str, str, int]]] = lambda _: []
    # For these visitor ids, each that has logged in, and the user id that it last logged in as.
    find_logins: Callable[[Sequence[str]], list[tuple[str, str]]] = lambda _: []


class AmbiguousInputError(UserError):
    """The files have more than one reading. `choices` belong to a single question."""

    def __init__(self, *questions: str, choices: Sequence[Choice] = ()) -> None:
        texts = [format_question(questions[0], *choices)] if choices else dict.fromkeys(questions)
        super().__init__("\n\n".join([*texts, "Nothing was changed."]))


def format_question(cause: str, *choices: Choice) -> str:
    width = max((len(option) for option, _ in choices), default=0)
    lines = [cause, *(f"  {option:<{width}}  {detail}".rstrip() for option, detail in choices)]
    return "\n".join(map(escape_unprintable, lines))


def escape_unprintable(line: str) -> str:
    """Keep a terminal from acting on control characters that come from a file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
