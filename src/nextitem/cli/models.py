"""The `models` commands."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from nextitem.service.serving.model_registry import ModelRegistry, RegistryOverview

app = typer.Typer(no_args_is_help=True, help="List trained models, and choose which one serves.")

_PRINTED_ACTIVATION_COUNT = 10
_ACTION_LABELS = {"trained": "Trained", "activated": "Activated", "rolled_back": "Rolled back to"}


@app.command("list")
def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifests as JSON.")] = False,
) -> None:
    """Show each version with its held-out scores, newest first. A star marks the current one."""
    import json

    overview = _run_operation(lambda registry: registry.get_overview())
    if as_json:
        models = [
            manifest.model_dump(mode="json")
            | {
                "current": manifest.version == overview.activations.current,
                "damaged": overview.damaged.get(manifest.version),
            }
            for manifest in overview.manifests
        ]
        print(json.dumps(models))
    elif overview.manifests or overview.damaged:
        _print_models(overview)
        _print_history(overview)
        for error_message in overview.damaged.values():
            print(error_message)
    else:
        print("No model yet: run `nextitem train`, or `nextitem models activate PATH`.")


@app.command("activate")
def activate_model(
    model: Annotated[
        str,
        typer.Argument(
            metavar="VERSION|PATH",
            help="A version from `models list`, a bundle directory, or a home directory.",
        ),
    ],
) -> None:
    """Make a model current. Running services switch within seconds."""
    from nextitem.model.bundle.registry import ModelNotFoundError, find_bundle_directory
    from nextitem.service.settings import Settings

    async def activate(registry: ModelRegistry) -> str:
        try:
            await registry.activate(model)
        except ModelNotFoundError:
            # With a Redis URL, the home may hold a version that was never published.
            for path in Path(model), Settings().home / "models" / model:
                if model and path.exists():
                    return await registry.activate_directory(find_bundle_directory(path))
            raise
        return model

    print(f"Model {_run_operation(activate)} is now current.")


@app.command("rollback")
def roll_back_model() -> None:
    """Activate the version that was current before."""
    print(f"Model {_run_operation(lambda registry: registry.rollback())} is now current.")


def _run_operation[Result](operation: Callable[[ModelRegistry], Awaitable[Result]]) -> Result:
    from nextitem.jobs.models import run_with_registry
    from nextitem.service.settings import Settings

    return run_with_registry(Settings(), operation)


def _print_models(overview: RegistryOverview) -> None:
    from nextitem.cli.printing import print_table

    state, rows = overview.activations, []
    rolled_back = {entry.replaced for entry in state.history if entry.action == "rolled_back"}
    for manifest in overview.manifests:
        version, scores = manifest.version, manifest.report.scores if manifest.report else {}
        decision = manifest.decision.reason if manifest.decision else ""
        if version in overview.damaged:
            decision = "Damaged."
        elif version in rolled_back and version not in state.versions:
            decision = f"Rolled back. {decision}"
        ndcg_cells = (
            f"{scores[name]['ndcg@10']:.4f}" if scores else "-"
            for name in ("served", "most-popular")
        )
        marker = "*" if version == state.current else ""
        rows.append([marker, version, f"{manifest.data.events:,}", *ndcg_cells, decision])
    print_table("", ["", "Version", "Events", "NDCG@10", "Most-popular", "Decision"], rows)


def _print_history(overview: RegistryOverview) -> None:
    for entry in overview.activations.history[::-1][:_PRINTED_ACTIVATION_COUNT]:
        replaced = f", in place of {entry.replaced}" if entry.replaced else ""
        action = _ACTION_LABELS[entry.action]
        print(f"{entry.time:%Y-%m-%d %H:%M:%S} UTC  {action} {entry.version}{replaced}")
