"""List the models, and choose which one serves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Query

from nextitem.errors import UserError
from nextitem.model.bundle.registry import ModelNotFoundError
from nextitem.service.api.authentication import AccessLevel
from nextitem.service.api.routes.parameters import CurrentWorker, declare_access, declare_path_id
from nextitem.service.api.schemas.models import CurrentModelResponse, ModelListResponse
from nextitem.service.problems import ProblemError
from nextitem.service.storage import RedisUnavailableError

router = APIRouter(tags=["Models"])

Version = Annotated[str, declare_path_id("version", "20260301-120000-0a1b2")]
Expected = Annotated[
    str | None,
    Query(alias="from", description="Refuse unless this is current, so a repeat changes nothing."),
]


@router.get("/models", **declare_access(AccessLevel.ADMIN))
async def list_models(worker: CurrentWorker) -> ModelListResponse:
    """Every model with its scores and its training curve, and the history of activations."""
    if worker.health.is_unavailable:
        overview = await worker.registry.get_cached_overview()
    else:
        overview = await worker.registry.get_overview()
    return ModelListResponse(
        current=overview.activations.current,
        serving=worker.model.version,
        previous=overview.previous,
        models=overview.manifests,
        damaged=overview.damaged,
        history=list(reversed(overview.activations.history)),
    )


@router.post("/models/rollback", **declare_access(AccessLevel.ADMIN, 409))
async def roll_back(worker: CurrentWorker, expected: Expected = None) -> CurrentModelResponse:
    """Activate the last valid model that was current. Every replica switches within seconds."""
    worker.health.require_redis()
    with _translate_errors():
        return CurrentModelResponse(current=await worker.registry.rollback(expected))


@router.post("/models/{version}/activate", **declare_access(AccessLevel.ADMIN, 404, 409))
async def activate(worker: CurrentWorker, version: Version) -> CurrentModelResponse:
    """Make this model current. Every replica switches within seconds."""
    worker.health.require_redis()
    with _translate_errors():
        await worker.registry.activate(version)
    return CurrentModelResponse(current=version)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except RedisUnavailableError:
        raise
    except UserError as error:
        raise ProblemError(
            404 if isinstance(error, ModelNotFoundError) else 409, str(error)
        ) from None
    except OSError as error:
        raise ProblemError(
            409, f"The models directory is not writable: {error.strerror}."
        ) from None
