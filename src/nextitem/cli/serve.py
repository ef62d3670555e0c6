"""`nextitem serve`."""

from typing import Annotated

import typer


def serve(
    host: Annotated[str, typer.Option(help="Beyond this machine needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="Processes; each uses one core.")] = 1,
) -> None:
    """Take events and serve recommendations over HTTP."""
    from nextitem.service.server import supervisor
    from nextitem.service.settings import Settings

    def announce(url: str) -> None:
        typer.echo(f"Serving on {url} (the console); the API is described at {url}/docs", err=True)

    supervisor.serve(Settings(), host, port, workers, announce)
