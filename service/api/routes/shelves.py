"""Routes that read and write shelves, with optimistic concurrency through ETags."""

import asyncio
from hashlib import blake2b
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Path, Response

from nextitem.service.api.authentication import AccessLevel
from nextitem.service.api.routes.parameters import CurrentWorker, declare_access
from nextitem.service.problems import ProblemError, build_validation_error
from nextitem.service.serving.shelves import (
    SHELF_NAME_PATTERN,
    ShelfConfig,
    ShelfList,
    find_shelf_warnings,
    validate_shelf,
)
from nextitem.service.storage.shelf_store import MAX_SHELVES, ShelfWriteStatus
from nextitem.service.worker import Worker

router = APIRouter(tags=["Shelves"])

_EXCLUDE_UNSET: dict[str, Any] = {"response_model_exclude_unset": True}
_EXAMPLE = {"k": 8, "seen": "exclude", "pins": [{"item_id": "85123A", "position": 1}]}

PathShelfName = Annotated[
    str,
    Path(
        pattern=SHELF_NAME_PATTERN,
        description="Up to 64 letters, digits, dots, dashes and underscores.",
        examples=["home"],
    ),
]


IfMatch = Annotated[
    str | None, Header(description="Write only if the shelf still has this `ETag`.")
]
IfNoneMatch = Annotated[str | None, Header(description="`*` writes only if the name is free.")]


@router.get("/shelves", **_EXCLUDE_UNSET, **declare_access(AccessLevel.ADMIN))
async def list_shelves(worker: CurrentWorker) -> ShelfList:
    """Every shelf, sorted by name."""
    return ShelfList(shelves=await worker.shelves.get_all(refresh=not worker.health.is_degraded))


@router.get("/shelves/{name}", **_EXCLUDE_UNSET, **declare_access(AccessLevel.ADMIN, 404))
async def get_shelf(worker: CurrentWorker, name: PathShelfName, response: Response) -> ShelfConfig:
    """The shelf as it was stored, with its `ETag` header and any `warnings`."""
    shelf = await worker.shelves.get_shelf(name, refresh=not worker.health.is_degraded)
    response.headers["etag"] = _compute_etag(worker.shelves.serialized_by_name[name])
    return await _add_warnings(worker, shelf)


@router.put("/shelves/{name}", **_EXCLUDE_UNSET, **declare_access(AccessLevel.ADMIN, 412))
async def put_shelf(
    worker: CurrentWorker,
    name: PathShelfName,
    shelf: Annotated[ShelfConfig, Body(examples=[_EXAMPLE])],
    response: Response,
    if_match: IfMatch = None,
    if_none_match: IfNoneMatch = None,
) -> ShelfConfig:
    """Creates or replaces a shelf. Every replica has it within a second."""
    if shelf.name not in (None, name):
        raise build_validation_error("name", "Give the same name as in the path, or leave it out")
    expected = await _evaluate_preconditions(worker, name, if_match, if_none_match)
    # Another worker may have just added the shelf's fields.
    await worker.replication.catalogue.poll_changes()
    validate_shelf(worker.model, shelf)
    serialized = shelf.serialize()
    await _write_shelf(worker, name, serialized, expected)
    response.headers["etag"] = _compute_etag(serialized)
    return await _add_warnings(worker, ShelfConfig.deserialize(name, serialized))


@router.delete("/shelves/{name}", status_code=204, **declare_access(AccessLevel.ADMIN, 409, 412))
async def delete_shelf(
    worker: CurrentWorker,
    name: PathShelfName,
    if_match: IfMatch = None,
    if_none_match: IfNoneMatch = None,
) -> None:
    """Requests that name the shelf get 404 from then on. Its counts stay in `/stats`."""
    expected = await _evaluate_preconditions(worker, name, if_match, if_none_match)
    await worker.attribution.experiments.require_unused_shelf(name)
    await _write_shelf(worker, name, b"", expected)


async def _evaluate_preconditions(
    worker: Worker, name: str, if_match: str | None, if_none_match: str | None
) -> bytes | None:
    """Return the stored JSON that satisfies the headers, or None for an unconditional write."""
    worker.health.require_redis()
    if if_match is None and if_none_match is None:
        return None
    await worker.shelves.poll()
    serialized = worker.shelves.serialized_by_name.get(name, b"")
    if if_match is not None and not _matches_etag(if_match, serialized):
        raise _build_conflict_error()
    if if_none_match is not None and _matches_etag(if_none_match, serialized):
        raise ProblemError(412, f"If-None-Match: A shelf named {name} already exists.")
    return serialized


async def _write_shelf(
    worker: Worker, name: str, serialized: bytes, expected: bytes | None
) -> None:
    status = await worker.store.shelves.put_shelf(name, serialized, expected)
    if status is ShelfWriteStatus.CONFLICT:
        raise _build_conflict_error()
    if status is ShelfWriteStatus.FULL:
        raise build_validation_error(
            "name", f"At most {MAX_SHELVES} shelves can be stored; delete one first"
        )
    await worker.shelves.poll()


async def _add_warnings(worker: Worker, shelf: ShelfConfig) -> ShelfConfig:
    warnings = await asyncio.to_thread(find_shelf_warnings, worker.model, shelf)
    return shelf.model_copy(update={"warnings": warnings}) if warnings else shelf


def _compute_etag(serialized: bytes) -> str:
    return f'"{blake2b(serialized, digest_size=12).hexdigest()}"'


def _matches_etag(header: str, serialized: bytes) -> bool:
    # A proxy that compresses the response marks its ETag as weak.
    etags = {etag.strip().removeprefix("W/") for etag in header.split(",")}
    return bool(serialized) and not etags.isdisjoint({"*", _compute_etag(serialized)})


def _build_conflict_error() -> ProblemError:
    return ProblemError(
        412, "The shelf was changed or deleted after it was read. Get it again for its new ETag."
    )
