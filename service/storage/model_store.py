"""Bundles and the activation state in Redis. All keys share a slot, so they fail over together."""

import asyncio
import hashlib
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, StringConstraints, TypeAdapter

from nextitem.model.bundle.activations import ActivationState
from nextitem.model.bundle.bundle import MANIFEST_FILE, Bundle, CorruptBundleError
from nextitem.model.bundle.manifest import FILE_NAME_PATTERN
from nextitem.model.bundle.registry import ModelNotFoundError
from nextitem.service.storage.redis.client import (
    Command,
    RedisClient,
    build_eval_command,
    load_script,
)
from nextitem.service.storage.redis.errors import RedisUnavailableError
from nextitem.service.storage.redis.lock import RedisLock

# At `maxmemory`, only new chunks are refused: a rollback must still work.
_WRITE_SCRIPT = load_script("models")
_CONTROL_SCRIPT = load_script("models", allow_out_of_memory=True)

# About 1 ms of Redis's time. With its header, a chunk fills one of the allocator's size classes.
CHUNK_BYTES = 2**18 - 64
_UPLOAD_TTL_SECONDS = 120  # since the last chunk of an uncommitted upload
_MAX_MEMORY_SHARE = 0.9  # of `maxmemory` that an upload may fill; the rest is for events


class BundleFileInfo(BaseModel):
    size: int
    sha256: str


BundleFiles = Mapping[str, BundleFileInfo]
_FileName = Annotated[str, StringConstraints(pattern=FILE_NAME_PATTERN)]  # it becomes a path
_FILE_NAME_ADAPTER: TypeAdapter[str] = TypeAdapter(_FileName)
_FILES_ADAPTER = TypeAdapter(dict[_FileName, BundleFileInfo])


class PublishedModels(NamedTuple):
    """A snapshot of the model store."""

    activations: ActivationState
    encoded_activations: bytes  # as stored, for compare-and-set
    bundles: dict[str, BundleFiles]  # the complete ones, by version
    corrupt_versions: frozenset[str]


def build_corruption_error(version: str) -> CorruptBundleError:
    return CorruptBundleError(
        f"Model {version} is damaged in Redis: run `nextitem models activate {version}` on a "
        "machine that has a valid copy, activate another version, or train again."
    )


class ModelStore:
    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self._prefix = f"{client.keys.prefix}:{{models}}"
        self._state_key, self._index_key = f"{self._prefix}:activations", f"{self._prefix}:index"
        self._last_replies: Any = None
        self.last_snapshot = _decode_snapshot(None, [])

    async def read_snapshot(self) -> PublishedModels:
        replies = await self._client.run([("GET", self._state_key), ("HGETALL", self._index_key)])
        if replies != self._last_replies:  # workers poll four times a second
            self.last_snapshot, self._last_replies = _decode_snapshot(*replies), replies
        return self.last_snapshot

    async def replace_activations(self, expected: PublishedModels, new: ActivationState) -> bool:
        """Compare-and-set. It also fails if the bundle of `new.current` is incomplete."""
        arguments = expected.encoded_activations, new.model_dump_json()
        command = self._build_command("activate", new.current or "", *arguments)
        return bool((await self._client.write([command]))[0])

    async def upload_bundle(self, bundle: Bundle) -> None:
        """The bundle becomes visible only once all of it is stored."""
        version, files, chunk_count = bundle.version, {}, 0
        try:
            for name in sorted([MANIFEST_FILE, *bundle.manifest.checksums]):
                digest, size = hashlib.sha256(), 0
                with (bundle.directory / name).open("rb") as file:
                    while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                        arguments = f"{name}:{size // CHUNK_BYTES}", chunk, _UPLOAD_TTL_SECONDS
                        command = self._build_command("add_chunk", version, *arguments)
                        # `write` waits for the replicas, so events never queue behind an upload.
                        if await self._client.write([command]) == [0]:
                            return  # another machine has completed the same upload
                        digest.update(chunk)
                        size, chunk_count = size + len(chunk), chunk_count + 1
                files[name] = BundleFileInfo(size=size, sha256=digest.hexdigest())
            if not await self._run_operation(
                "commit", version, _FILES_ADAPTER.dump_json(files), chunk_count
            ):
                raise RedisUnavailableError(f"Redis lost chunks of model {version} during upload.")
        except RedisUnavailableError, OSError:
            with suppress(RedisUnavailableError):
                await self._run_operation("abort", version)
            raise

    async def download_bundle(
        self, version: str, files: BundleFiles, output_directory: Path
    ) -> None:
        output_directory.mkdir()
        for name, expected in files.items():
            digest = hashlib.sha256()
            with (output_directory / name).open("wb") as file:
                for index in range(math.ceil(expected.size / CHUNK_BYTES)):
                    chunk = await self._read_chunk(version, name, index)
                    digest.update(chunk)
                    await asyncio.to_thread(file.write, chunk)
            if digest.hexdigest() != expected.sha256:
                if await self._run_operation(
                    "mark_corrupt", version, _FILES_ADAPTER.dump_json(dict(files))
                ):
                    raise build_corruption_error(version)
                raise ModelNotFoundError(version)  # it was deleted during the download

    async def read_manifest(self, version: str, files: BundleFiles) -> bytes:
        indices = range(math.ceil(files[MANIFEST_FILE].size / CHUNK_BYTES))
        return b"".join(
            [await self._read_chunk(version, MANIFEST_FILE, index) for index in indices]
        )

    async def delete_bundle(self, version: str) -> None:
        """Does nothing if `version` is current."""
        await self._run_operation("delete", version)

    async def read_memory_limits(self) -> tuple[float, float]:
        """`maxmemory`, and the bytes available for an upload. Both are infinite if it is unset."""
        max_bytes = available_bytes = math.inf
        for primary in await self._client.get_primaries():
            info = await self._client.get_info(primary, "memory")
            if limit := int(info.get("maxmemory", 0)):
                free_bytes = _MAX_MEMORY_SHARE * limit - int(info["used_memory"])
                max_bytes, available_bytes = min(max_bytes, limit), min(available_bytes, free_bytes)
        return max_bytes, available_bytes

    def create_trainer_lock(self) -> RedisLock:
        return RedisLock(self._client, f"{self._prefix}:trainer")

    async def _read_chunk(self, version: str, name: str, index: int) -> bytes:
        key = self._get_chunks_key(version)
        return await self._client.call("HGET", key, f"{name}:{index}") or b""

    async def _run_operation(self, operation: str, version: str, *arguments: bytes | int) -> bool:
        return bool(await self._client.call(*self._build_command(operation, version, *arguments)))

    def _build_command(
        self, operation: str, version: str, *arguments: str | bytes | int
    ) -> Command:
        script = _WRITE_SCRIPT if operation == "add_chunk" else _CONTROL_SCRIPT
        keys = [self._state_key, self._index_key, self._get_chunks_key(version)]
        return build_eval_command(script, keys, operation, version, *arguments)

    def _get_chunks_key(self, version: str) -> str:
        return f"{self._prefix}:bundle:{version}"


def _decode_snapshot(encoded_activations: bytes | None, pairs: list[bytes]) -> PublishedModels:
    index = dict(zip(map(_FILE_NAME_ADAPTER.validate_python, pairs[::2]), pairs[1::2], strict=True))
    return PublishedModels(
        ActivationState.model_validate_json(encoded_activations or "{}"),
        encoded_activations or b"",
        {version: _FILES_ADAPTER.validate_json(files) for version, files in index.items() if files},
        frozenset(version for version, files in index.items() if not files),
    )
