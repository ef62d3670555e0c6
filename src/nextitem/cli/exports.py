"""`nextitem export`."""

import gc
from pathlib import Path
from typing import Annotated, Literal

import typer

app = typer.Typer(
    no_args_is_help=True, help="Write events, items, shelves, lists or an audience to a file."
)

OutputFile = Annotated[Path, typer.Argument(help="Ending in .csv, .csv.gz or .parquet.")]
SeenOption = Annotated[
    Literal["exclude", "include", "only", "purchased"] | None,
    typer.Option(help="Which items of the history to list. The model has a default."),
]


@app.callback()
def configure_garbage_collector() -> None:
    gc.set_threshold(1_000_000)  # cycle collection would take a tenth of the run time


@app.command()
def events(file: OutputFile) -> None:
    """Write every stored event, in a form that `nextitem import` reads back."""
    import asyncio

    from nextitem.jobs import exporting
    from nextitem.service.settings import Settings

    user_count, row_count = asyncio.run(exporting.export_stored_events(Settings(), file))
    _print_summary(f"Wrote {row_count:,} events of {user_count:,} users to {file}.", not user_count)


@app.command()
def items(
    file: OutputFile,
    deleted: Annotated[
        bool, typer.Option("--deleted", help="Add a row for each item that was deleted.")
    ] = False,
) -> None:
    """Write the catalogue, in a form that `nextitem import --items` reads back."""
    import asyncio

    from nextitem.jobs import exporting
    from nextitem.service.settings import Settings

    row_count, omitted_count = asyncio.run(
        exporting.export_stored_items(Settings(), file, deleted=deleted)
    )
    _print_summary(
        f"Wrote {row_count:,} items to {file}.", not (row_count or omitted_count), "The catalogue"
    )
    if omitted_count:
        typer.echo(
            f"Left out {omitted_count:,} deleted items. Add --deleted if they must stay out "
            "of lists in a store that also gets their events."
        )


@app.command()
def shelves(file: Annotated[Path, typer.Argument(help="It will hold JSON.")]) -> None:
    """Write the stored shelves, in a form that `nextitem import --shelves` reads back."""
    import asyncio

    from nextitem.jobs.shelves import export_shelves
    from nextitem.service.settings import Settings

    typer.echo(f"Wrote {asyncio.run(export_shelves(Settings(), file)):,} shelves to {file}.")


@app.command()
def recommendations(
    file: OutputFile,
    k: Annotated[
        int | None, typer.Option("--k", "-k", min=1, max=500, help="Items per user; 10 by default.")
    ] = None,
    shelf: Annotated[
        str | None, typer.Option(metavar="NAME", help="Apply this stored shelf.")
    ] = None,
    category: Annotated[
        list[str] | None, typer.Option(help="Only items in this category. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Leave out this item. Repeatable.")
    ] = None,
    seen: SeenOption = None,
    objective: Annotated[
        Literal["next", "purchase"] | None,
        typer.Option(help="Rank by the next event, which is the default, or the next purchase."),
    ] = None,
    weight_by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Favour items with more of this field.")
    ] = None,
    weight: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The exponent of --weight-by; 0.5 by default."),
    ] = None,
    filter: Annotated[
        list[str] | None, typer.Option(help="A condition, such as 'price<5'. Repeatable.")
    ] = None,
    distinct: Annotated[
        str | None, typer.Option(metavar="FIELD", help="At most one item for each of its values.")
    ] = None,
    diversity: Annotated[
        float | None, typer.Option(min=0, max=1, help="Trade score for variety.")
    ] = None,
    explore: Annotated[
        float | None, typer.Option(min=0, max=1, help="The share of positions for new items.")
    ] = None,
    fields: Annotated[
        str | None, typer.Option(help="Attributes to add as columns, such as price,image.")
    ] = None,
    users: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Only these users: one id a line, or a user_id column."),
    ] = None,
    track: Annotated[
        bool, typer.Option("--track", help="Count the lists, and add a recommendation_id column.")
    ] = False,
) -> None:
    """Write each stored user's list, as the service would answer now."""
    import asyncio

    from nextitem.jobs import batch
    from nextitem.service.settings import Settings

    user_ids = None
    if users is not None:
        from nextitem.importers import read_user_ids  # a slow import that only --users needs

        user_ids = read_user_ids(users)
    options = dict(
        k=k,
        category=category,
        exclude=exclude,
        seen=seen,
        objective=objective,
        weight_by=weight_by,
        weight=weight,
        filter=filter,
        distinct=distinct,
        diversity=diversity,
        explore=explore,
        fields=fields,
    )
    option_values = {name: value for name, value in options.items() if value is not None}
    result = asyncio.run(
        batch.export_recommendations(Settings(), file, option_values, shelf, user_ids, track)
    )
    summary = f"Wrote {result.row_count:,} recommendations for {result.user_count:,} users"
    _print_summary(f"{summary} to {file}.", is_empty=users is None and not result.user_count)
    if users is not None and result.empty_history_count:
        typer.echo(
            f"{result.empty_history_count:,} of these users have no positive events, "
            "so their lists are not personal.",
            err=True,
        )
    if result.model_version is None:
        typer.echo("There is no model yet, so these are trending lists.", err=True)


@app.command()
def audience(
    file: OutputFile,
    item: Annotated[str, typer.Option(metavar="ID", help="The item to find users for.")],
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="How many users.")] = 1_000,
    seen: SeenOption = None,
) -> None:
    """Write the users who are most likely to want an item."""
    import asyncio

    from nextitem.jobs import batch
    from nextitem.service.settings import Settings

    result = asyncio.run(batch.export_audience(Settings(), file, item, k, seen))
    _print_summary(
        f"Wrote {result.row_count:,} of {result.user_count:,} users to {file}.",
        not result.user_count,
    )


def _print_summary(summary: str, is_empty: bool, source: str = "The store") -> None:
    typer.echo(summary)
    if is_empty:
        typer.echo(f"{source} is empty. Is NEXTITEM_HOME or NEXTITEM_REDIS_URL right?", err=True)
