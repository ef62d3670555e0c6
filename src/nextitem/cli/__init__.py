"""The command line. Commands import what is heavy inside their functions, so help is instant."""

import atexit
import gc
import signal
import sys
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from nextitem.cli import demo, exports, imports, models, serve, train
from nextitem.compiled import ensure_writable_cache
from nextitem.errors import UserError


def raise_exit(message: str, status: int = 1) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(status)


class CommandGroup(TyperGroup):
    """Ends a command with a one-line message, and no traceback, unless the cause is a bug."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise_exit(f"Error: {error}")
        except BrokenPipeError:
            raise  # as after `| head`, which Typer ends quietly
        except OSError as error:
            location = f": {error.filename}" if error.filename else ""
            raise_exit(f"Error: {error.strerror or error}{location}")
        except MemoryError:
            raise_exit("Error: This machine ran out of memory.")
        except KeyboardInterrupt:
            raise_exit("Interrupted.", 130)


app = typer.Typer(
    cls=CommandGroup,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # loading Rich would double the time that help takes
    pretty_exceptions_enable=False,  # plain tracebacks: no locals, which may hold keys
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("demo")(demo.demo)
app.command("import")(imports.import_files)
app.command("train")(train.train)
app.command("serve")(serve.serve)
app.command("evaluate")(train.evaluate)
app.command("simulate")(demo.simulate)
app.add_typer(models.app, name="models")
app.add_typer(exports.app, name="export")


def print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"nextitem {version('nextitem')}")
        raise typer.Exit


@app.callback()
def nextitem(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=print_version, is_eager=True),
    ] = False,
) -> None:
    """What will this user want next? Import events, train a model, serve recommendations."""
    from nextitem.scratch import remove_abandoned_directories

    remove_abandoned_directories()  # a killed command may have left a copy of the users' data


def _skip_last_collection() -> None:
    """It walks every library's objects. Triton, from PyTorch's GPU build, would report leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    gc.set_threshold(20_000)  # loading libraries, and each batch of events, would trigger it
    atexit.register(_skip_last_collection)
    ensure_writable_cache()
    app(prog_name="nextitem")
