"""The event files and the item file of one command, read together and checked to share ids."""

from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nextitem.errors import UserError
from nextitem.exporters.tables import build_unguarded_sql
from nextitem.importers.context import open_context
from nextitem.importers.events import EventFiles
from nextitem.importers.formats import open_tables
from nextitem.importers.items import ItemFile
from nextitem.importers.names import EVENT_NAMES, ITEMS, is_named, match_names
from nextitem.importers.options import AmbiguousInputError, FileOptions, StoreLookups
from nextitem.model.data.items import Item
from nextitem.model.data.roles import EventTypeMapping
from nextitem.training.dataset import EventLog

MIN_OVERLAP = 0.2  # below this, the events and the items use different kinds of id


class Inputs(NamedTuple):
    events: EventFiles | None
    items: ItemFile | None

    @property
    def summary(self) -> str:
        return "\n".join(str(part.summary) for part in self if part)

    def build_catalogue(self) -> list[Item]:
        return [Item(**update) for update in self.items.iterate_updates()] if self.items else []


@contextmanager
def read_inputs(
    paths: Sequence[Path],
    item_path: Path | None,
    options: FileOptions,
    mapping: EventTypeMapping,
    store: StoreLookups = StoreLookups(),  # noqa: B008 (immutable)
) -> Iterator[Inputs]:
    """Read and validate all of every file, and then yield their events and items.

    Args:
        paths: Event files, directories or glob patterns. May be empty.
        item_path: An item file or directory, or None.
        options: What the user said about the files.
        mapping: Gives each event type's role.
        store: What earlier imports left. By default the store is taken to be empty.

    Raises:
        AmbiguousInputError: The files have more than one reading. It lists the choices.
        UserError: A file is malformed or exceeds a limit.
    """
    with ExitStack() as stack:

        def read_items(path: Path, event_item_ids: Set[str] | None) -> ItemFile:
            context = stack.enter_context(open_context(options, mapping, store))
            return ItemFile(context, path, event_item_ids)

        events = items = named_ids = None
        if paths:
            if item_path:  # a Segment product with several ids is named by the catalogue's
                store = replace(store, get_catalogue_ids=lambda: read_items(item_path, set()).ids)
            events = EventFiles(stack.enter_context(open_context(options, mapping, store)), paths)
            named_ids = set(events.item_ids)
        if item_path:
            items = read_items(item_path, named_ids)
        if events and items and named_ids and compute_overlap(named_ids, items.ids) < MIN_OVERLAP:
            cause = (
                f"The events and the items have few ids in common ({len(named_ids & items.ids):,})."
                f" The events name {sorted(named_ids - items.ids)[:3]}, and the items have "
                f"{sorted(items.ids - named_ids)[:3]}. Name the columns that match, with "
                "--item-column and --id-column, or import the files separately."
            )
            raise AmbiguousInputError(cause, choices=list_item_choices(events, items.ids))
        yield Inputs(events, items)


def read_for_training(
    paths: Sequence[Path],
    item_path: Path | None,
    options: FileOptions,
    mapping: EventTypeMapping,
    history_limit: int,
) -> tuple[EventLog, list[Item], str]:
    """As `read_inputs`, but return the events as a log, the catalogue and the summary."""
    with read_inputs(paths, item_path, options, mapping) as inputs:
        assert inputs.events
        return inputs.events.build_log(history_limit), inputs.build_catalogue(), inputs.summary


def read_user_ids(path: Path) -> list[str]:
    """Return the distinct ids in the standard user column, or in a file's only column."""
    user_ids = []
    with open_context(FileOptions()) as context:
        for table in open_tables(context, [path]):
            positions = match_names(table.names, EVENT_NAMES["user"]) or range(len(table.names))
            if len(positions) != 1:
                raise UserError(f"{path} needs one user_id column. It has {table.names[:40]}.")
            rows = f"(SELECT *, row_error AS skip_reason FROM {table.source})"
            table.check_rows(context.session, rows)
            cell = build_unguarded_sql(table.build_text_sql(positions[0]))
            query = f"SELECT {cell} FROM {rows} WHERE row_error IS NULL"
            user_ids += context.session.fetch_column(query)
    return list(dict.fromkeys(filter(None, user_ids)))


def compute_overlap(first: Set[str], second: Set[str]) -> float:
    """Return the share of the smaller set that is in the larger. A feed may have few items."""
    smaller, larger = sorted((first, second), key=len)
    return sum(item_id in larger for item_id in smaller) / len(smaller) if smaller else 1


def list_item_choices(events: EventFiles, item_ids: Set[str]) -> list[tuple[str, str]]:
    """Return `--item-column` for each unread column whose samples are among `item_ids`."""
    choices = []
    for columns in events.columns[:1]:
        for column in columns.list_unread():
            values = set(columns.schema.get_values(column))
            # Other columns of numbers would match numeric ids by chance.
            is_id = is_named(column.name, f".*({ITEMS}|varia).*") or not "".join(values).isdigit()
            if values and is_id and compute_overlap(values, item_ids) >= MIN_OVERLAP:
                choices += columns.schema.list_choices("item", [column])
    return choices
