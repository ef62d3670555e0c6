"""The model authority: which bundles exist, and which of them is current.

The authority is Redis if it has a URL, and the models directory then only caches bundles. With the
embedded Redis, the authority is the directory. Reading never changes the authority.
"""

import asyncio
import logging
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nextitem.errors import UserError
from nextitem.model.bundle.activations import MAX_RETAINED_VERSIONS, ActivationState
from nextitem.model.bundle.bundle import MANIFEST_FILE, Bundle, CorruptBundleError, read_manifest
from nextitem.model.bundle.manifest import Manifest
from nextitem.model.bundle.registry import LocalRegistry, ModelNotFoundError
from nextitem.scratch import create_scratch_directory
from nextitem.service.storage.model_store import (
    ModelStore,
    PublishedModels,
    build_corruption_error,
)
from nextitem.service.storage.redis.client import RedisClient
from nextitem.service.storage.redis.errors import RedisUnavailableError

logger = logging.getLogger(__name__)

# Redis keeps bundles other than the current and the previous one only within both of these limits.
_MAX_RETAINED_BYTES = 2**30
_MAX_RETAINED_MEMORY_SHARE = 0.25  # of `maxmemory`


class RegistryOverview(NamedTuple):
    activations: ActivationState
    manifests: list[Manifest]  # newest first
    damaged: dict[str, str]  # an error message for each version that does not open
    previous: str | None  # the version that a rollback would activate


class ModelRegistry:
    """Its methods raise `RedisUnavailableError` if Redis is the authority and does not answer."""

    def __init__(self, home: Path, client: RedisClient | None) -> None:
        self._local = LocalRegistry(home)
        self._store = ModelStore(client) if client and not client.embedded_server else None
        self._temporary_cache: LocalRegistry | None = None  # if the directory is read-only
        self._exit_stack = ExitStack()
        self._copy_lock = asyncio.Lock()

    def close(self) -> None:
        self._exit_stack.close()

    async def read_activations(self) -> ActivationState:
        if self._store:
            return (await self._store.read_snapshot()).activations
        return await asyncio.to_thread(self._local.read_activations)

    async def open(self, version: str) -> Bundle:
        """Return the verified bundle, after downloading it if this machine has no valid copy.

        Raises:
            ModelNotFoundError: The authority has no such version.
            CorruptBundleError: Neither this machine nor Redis has a valid copy.
        """
        if self._store is None:
            return await asyncio.to_thread(self._local.open, version)
        snapshot = await self._store.read_snapshot()
        if version not in _list_versions(snapshot):  # the directory may hold another store's
            raise ModelNotFoundError(version)
        try:
            return await asyncio.to_thread(self._local.open, version)
        except (ModelNotFoundError, CorruptBundleError) as error:
            if version in snapshot.corrupt_versions:
                raise build_corruption_error(version) from None
            if version not in snapshot.bundles:
                raise
            if isinstance(error, CorruptBundleError):
                logger.warning("The local copy of model %s is damaged. Downloading it.", version)
        download = partial(self._store.download_bundle, version, snapshot.bundles[version])
        return await self._add_copy(self._get_cache(), version, download)

    async def open_current(self) -> Bundle | None:
        version = (await self.read_activations()).current
        return await self.open(version) if version else None

    async def activate(self, version: str) -> None:
        await self._activate_bundle(await self.open(version))

    async def activate_directory(self, directory: Path) -> str:
        """Copy the bundle in `directory` to the authority, activate it, and return its version."""
        source = await asyncio.to_thread(Bundle.open, directory)

        def copy_files(output_directory: Path) -> None:
            output_directory.mkdir()
            for name in MANIFEST_FILE, *source.manifest.checksums:
                shutil.copyfile(directory / name, output_directory / name)

        for manifest in await self.list_manifests():
            if manifest.version == source.version and manifest != source.manifest:
                raise UserError(f"A different model already has the version {source.version}.")
        cache = self._get_cache() if self._store else self._local
        bundle = await self._add_copy(
            cache, source.version, lambda path: asyncio.to_thread(copy_files, path)
        )
        await self._activate_bundle(bundle)
        return source.version

    async def rollback(self, expected: str | None = None) -> str:
        """Activate the last valid version that was current before, and return it.

        If `expected` is given, it must be the current version.
        """
        state = await self.read_activations()
        if expected not in (None, state.current):
            raise UserError(f"Model {expected} is not current, so nothing was rolled back.")
        for version in state.versions[1:]:
            try:
                bundle = await self.open(version)
            except ModelNotFoundError, CorruptBundleError:
                continue
            await self.upload_bundle(bundle)
            new_state = state.record_activation("rolled_back", version, bundle.manifest.data.events)
            if await self.replace_activations(state, new_state):
                return version
            raise UserError("Another model was activated meanwhile, so nothing was rolled back.")
        raise UserError("There is no earlier model to roll back to: see `nextitem models list`.")

    async def upload_bundle(self, bundle: Bundle) -> None:
        """Store `bundle` in Redis, if Redis is the authority and lacks it."""
        if self._store is None:
            return
        snapshot = await self._store.read_snapshot()
        if bundle.version in snapshot.bundles:
            return
        size = sum(path.stat().st_size for path in bundle.directory.iterdir())
        if size > (await self._store.read_memory_limits())[1]:
            for version in {*snapshot.bundles} - {*snapshot.activations.versions[:2]}:
                await self._store.delete_bundle(version)
            await asyncio.sleep(0.1)  # Redis frees large values in the background
            if size > (await self._store.read_memory_limits())[1]:
                raise RedisUnavailableError(
                    f"Redis has too little free memory for model {bundle.version} "
                    f"({size / 2**20:,.1f} MB): raise its maxmemory."
                )
        await self._store.upload_bundle(bundle)

    async def replace_activations(self, expected: ActivationState, new: ActivationState) -> bool:
        """Compare-and-set. The bundle of `new.current` must have been uploaded."""
        if self._store is None:
            return await asyncio.to_thread(self._local.replace_activations, expected, new)
        snapshot = await self._store.read_snapshot()
        if snapshot.activations != expected:
            return False
        if not await self._store.replace_activations(snapshot, new):
            return False
        with suppress(OSError):  # only `load_model`, which has no Redis, reads this copy
            await asyncio.to_thread(self._local.replace_activations, None, new)
        await self.apply_retention_policy()
        return True

    async def apply_retention_policy(self) -> None:
        """Delete from Redis the bundles that are least likely to be activated."""
        if self._store is None:
            return
        with suppress(RedisUnavailableError):  # the next activation deletes them
            snapshot = await self._store.read_snapshot()
            max_memory, _ = await self._store.read_memory_limits()
            available_bytes = min(_MAX_RETAINED_BYTES, _MAX_RETAINED_MEMORY_SHARE * max_memory)
            activated, retained = snapshot.activations.versions, set()
            newest = sorted(snapshot.bundles, reverse=True)[:MAX_RETAINED_VERSIONS]
            for version in dict.fromkeys([*activated[:2], *newest[:1], *activated, *newest]):
                available_bytes -= sum(f.size for f in snapshot.bundles.get(version, {}).values())
                if version in activated[:2] or available_bytes >= 0:
                    retained.add(version)
            for version in {*snapshot.bundles, *snapshot.corrupt_versions} - retained:
                await self._store.delete_bundle(version)

    async def list_manifests(self) -> list[Manifest]:
        """The authority's readable manifests, newest first."""
        manifests = await asyncio.to_thread(self._local.list_manifests)
        if self._store is None:
            return manifests
        snapshot = await self._store.read_snapshot()
        manifests = [m for m in manifests if m.version in _list_versions(snapshot)]
        for version in {*snapshot.bundles} - {manifest.version for manifest in manifests}:
            encoded = await self._store.read_manifest(version, snapshot.bundles[version])
            with suppress(ValueError):
                manifests.append(Manifest.model_validate_json(encoded))
        return sorted(manifests, key=lambda manifest: manifest.created, reverse=True)

    async def get_overview(self) -> RegistryOverview:
        return await asyncio.to_thread(self._build_overview, await self.list_manifests())

    async def get_cached_overview(self) -> RegistryOverview:
        """`get_overview` from the last poll and the local manifests, with no call to Redis."""
        manifests = await asyncio.to_thread(self._local.list_manifests)
        return await asyncio.to_thread(self._build_overview, manifests)

    def _build_overview(self, manifests: list[Manifest]) -> RegistryOverview:
        snapshot = self._store.last_snapshot if self._store else None
        state = snapshot.activations if snapshot else self._local.read_activations()
        versions = _list_versions(snapshot) if snapshot else {*self._local.list_versions()}
        readable_versions = {manifest.version for manifest in manifests}
        valid_versions, errors = set(), {}
        for version in sorted({*versions, *state.versions[:1]}):
            if snapshot and version in snapshot.bundles and version in readable_versions:
                valid_versions.add(version)  # even if the local copy is not
            try:
                self._local.open(version)
                valid_versions.add(version)
            except CorruptBundleError as error:
                errors[version] = str(error)
            except ModelNotFoundError:
                if version == state.current and version not in valid_versions:
                    errors[version] = (
                        f"Model {version} is missing: activate another version, or train again."
                    )
            if snapshot and version in snapshot.corrupt_versions:
                errors[version] = str(build_corruption_error(version))
        return RegistryOverview(
            state,
            [manifest for manifest in manifests if manifest.version in versions],
            errors,
            next((version for version in state.versions[1:] if version in valid_versions), None),
        )

    async def _activate_bundle(self, bundle: Bundle) -> None:
        while True:
            await self.upload_bundle(bundle)
            state, event_count = await self.read_activations(), bundle.manifest.data.events
            new_state = state.record_activation("activated", bundle.version, event_count)
            if await self.replace_activations(state, new_state):
                return

    async def _add_copy(
        self, cache: LocalRegistry, version: str, write_files: Callable[[Path], Awaitable[None]]
    ) -> Bundle:
        """Add `version` to `cache` with `write_files`, unless `cache` has a valid copy."""
        async with self._copy_lock:
            with ExitStack() as stack:
                # Blocks while another worker copies, so that only one of them downloads a version.
                parent = await asyncio.to_thread(
                    stack.enter_context, cache.create_download_directory()
                )
                with suppress(ModelNotFoundError, CorruptBundleError):
                    return await asyncio.to_thread(cache.open, version)
                await write_files(parent / version)
                bundle = Bundle(parent / version, read_manifest(parent / version))
                await asyncio.to_thread(cache.add, bundle, (await self.read_activations()).versions)
                await asyncio.to_thread(stack.close)  # deletes the pruned bundles
        return await asyncio.to_thread(cache.open, version)

    def _get_cache(self) -> LocalRegistry:
        with suppress(OSError):
            self._local.directory.mkdir(parents=True, exist_ok=True)
        if os.access(self._local.directory, os.W_OK):
            return self._local
        if self._temporary_cache is None:
            home = self._exit_stack.enter_context(create_scratch_directory())
            self._temporary_cache = LocalRegistry(home)
        return self._temporary_cache


def _list_versions(snapshot: PublishedModels) -> set[str]:
    """Includes rollback targets that Redis has deleted, since a machine may have a copy."""
    return {*snapshot.bundles, *snapshot.corrupt_versions, *snapshot.activations.versions}
