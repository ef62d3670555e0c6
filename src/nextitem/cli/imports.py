"""`nextitem import`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nextitem.cli.file_options import with_file_options
from nextitem.errors import UserError

if TYPE_CHECKING:
    from nextitem.importers import FileOptions, Inputs
    from nextitem.jobs.importing import ImportResult


@with_file_options
def import_files(
    events: Annotated[
        list[Path] | None, typer.Argument(help="CSV, JSON or Parquet files, or directories.")
    ] = None,
    items: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Titles, categories and availability.")
    ] = None,
    shelves: Annotated[
        Path | None, typer.Option(metavar="FILE", help="As `export shelves` writes them.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what was understood; store nothing.")
    ] = False,
    undo: Annotated[
        bool, typer.Option("--undo", help="Remove the events that this command stored.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Make --items the complete catalogue.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Let --replace remove over half, or ids differ.")
    ] = False,
    repeats: Annotated[
        Literal["new", "stored"] | None,
        typer.Option(help="What rows are that look like stored events, but have no id."),
    ] = None,
    only_if_empty: Annotated[
        bool, typer.Option("--only-if-empty", help="Refuse a store that has events or items.")
    ] = False,
    *,
    file_options: FileOptions,
) -> None:
    """Load events and items into the store. Running it twice changes nothing."""
    if undo and not events:
        raise UserError("--undo removes events: name the files that brought them.")
    if not (events or items or shelves):
        raise UserError("Name a file of events, or a file of items with --items.")
    if replace and not items:
        raise UserError("--replace is about the catalogue: name its file with --items.")

    import asyncio

    from nextitem.importers import read_inputs
    from nextitem.importers.events import read_identity
    from nextitem.jobs import importing
    from nextitem.service.settings import Settings

    settings = Settings()
    if events and undo and not dry_run:
        count = asyncio.run(importing.undo_import(settings, read_identity(events, file_options)))
        unknown = "The store has no record of an import of these files."
        effect = unknown if count is None else "The model forgets them when it is next trained."
        typer.echo(f"Removed {count or 0:,} events. {effect}")
        if items or shelves:
            typer.echo("The catalogue and the shelves stay as they are.")
        return
    options = importing.ImportOptions(
        dry_run=dry_run, replace=replace, force=force, only_if_empty=only_if_empty, repeats=repeats
    )
    # Reading a file validates all of it, so an invalid one stops the command before any write.
    if shelves:  # importing this module takes a tenth of a second
        from nextitem.jobs.shelves import read_shelves, store_shelves

        shelf_configs = read_shelves(shelves)
    with (
        importing.open_store_lookups(settings) as lookups,
        read_inputs(events or [], items, file_options, settings.roles, lookups) as inputs,
    ):
        if inputs.summary:
            typer.echo(inputs.summary)
        if not dry_run or (replace and not undo):
            result = asyncio.run(importing.import_inputs(settings, inputs, options))
            for line in _describe_result(result, inputs, dry_run=dry_run, history=settings.history):
                typer.echo(line)
        if dry_run:
            typer.echo("This was a dry run, so nothing was changed.")
        elif shelves:
            typer.echo(f"Stored {asyncio.run(store_shelves(settings, shelf_configs)):,} shelves.")


def _describe_result(
    result: ImportResult, inputs: Inputs, *, dry_run: bool, history: int
) -> Iterator[str]:
    from nextitem.model.data.events import EventStatus

    counts = result.statuses
    if inputs.events and not dry_run:
        duplicate_count = counts[EventStatus.DUPLICATE] + counts[EventStatus.CONFLICT]
        yield (
            f"Stored {counts[EventStatus.ACCEPTED]:,} new events; "
            f"{duplicate_count:,} duplicates were in the store already."
        )
    if count := counts[EventStatus.CONFLICT]:
        yield f"Kept the stored total in {count:,} conflicts: order lines with another total."
    if count := counts[EventStatus.SUPPRESSED]:
        yield f"Skipped {count:,} suppressed events, which are from before their user's erasure."
    if result.merged_count:
        yield f"Merged {result.merged_count:,} stored anonymous users into known ones."
    if count := result.trimmed_count + counts[EventStatus.TOO_OLD]:
        yield (
            f"Trimmed {count:,} old events: each user keeps the newest {history:,} "
            "(NEXTITEM_HISTORY), until the user expires (NEXTITEM_USER_EXPIRY_DAYS)."
        )
    if inputs.items and not dry_run:
        yield f"Stored {len(inputs.items.ids):,} items in the catalogue."
    if dry_run:
        yield f"--replace would remove {result.removed_item_count:,} items."
    elif result.removed_item_count:
        yield f"Removed {result.removed_item_count:,} items that the file lacks."
    if ids := result.unlisted_item_ids:
        yield (
            f"Events name {len(ids):,} ids that the file lacks, such as {ids[0]!r}. "
            "After --replace they are not recommended."
        )
