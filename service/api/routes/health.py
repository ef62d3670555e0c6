"""Liveness, readiness and metrics."""

from typing import get_args

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from nextitem.service.api.authentication import AccessLevel
from nextitem.service.api.routes.parameters import CurrentWorker, declare_access
from nextitem.service.api.schemas.health import HealthProblemResponse, Liveness, Readiness
from nextitem.service.health import ProblemCode
from nextitem.service.metrics import MetricsCollector
from nextitem.service.problems import build_unavailable_error

router = APIRouter(tags=["Status"])


@router.get("/healthz", **declare_access(AccessLevel.ANYONE))
async def liveness() -> Liveness:
    """200 while the process answers."""
    return Liveness()


@router.get("/readyz", **declare_access(AccessLevel.ANYONE, 503))
async def readiness(worker: CurrentWorker) -> Readiness:
    """503 until this worker has the catalogue, and a model if there is one. Then always 200."""
    if reason := worker.health.not_ready_reason:
        raise build_unavailable_error(reason)
    problems = [HealthProblemResponse(**p._asdict()) for p in worker.health.list_problems()]
    return Readiness(
        model_version=worker.model.version,
        degraded=bool(problems),
        problems=problems,
        durability=worker.store.client.durability,
    )


@router.get("/metrics", response_class=PlainTextResponse, **declare_access(AccessLevel.CLIENT))
async def metrics(worker: CurrentWorker) -> PlainTextResponse:
    """This replica's metrics, over all its workers, for Prometheus."""
    health = worker.health
    if not health.is_degraded:
        await worker.attribution.flush(wait_for_aggregator=True)
    problems, bundle = dict(health.list_problems()), worker.model.bundle
    scrape = MetricsCollector(
        totals=worker.metrics.sum_counts(),
        is_degraded=health.is_degraded or bool(problems),
        problems={code: code in problems for code in get_args(ProblemCode)},
        memory_used_ratio=health.memory_used_ratio,
        model=bundle.manifest if bundle else None,
    )
    return PlainTextResponse(scrape.render_text(), media_type="text/plain; version=0.0.4")
