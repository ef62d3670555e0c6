"""Synchronous access to the model authority, for commands."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import typer

from nextitem.errors import UserError
from nextitem.model.bundle.activations import ActivationState
from nextitem.model.bundle.bundle import Bundle
from nextitem.model.bundle.manifest import Manifest
from nextitem.model.bundle.registry import LocalRegistry
from nextitem.service.serving.model_registry import ModelRegistry
from nextitem.service.settings import Settings
from nextitem.service.storage import RedisUnavailableError, open_store
from nextitem.service.storage.model_store import ModelStore

_TIMEOUT_SECONDS = 10
_LOCK_LEASE_SECONDS = 15  # the longest that a killed trainer blocks the next one


def run_with_registry[Result](
    settings: Settings, operation: Callable[[ModelRegistry], Awaitable[Result]]
) -> Result:
    """Raises `RedisUnavailableError` if `settings.redis_url` is set and does not answer."""

    async def run_operation() -> Result:
        if not settings.redis_url:
            return await operation(ModelRegistry(settings.home, None))
        async with open_store(settings, timeout_seconds=_TIMEOUT_SECONDS) as store:
            with closing(ModelRegistry(settings.home, store.client)) as registry:
                return await operation(registry)

    return asyncio.run(run_operation())


def has_store(settings: Settings) -> bool:
    """False if opening the store would create an embedded Redis."""
    return bool(settings.redis_url) or (settings.home / "redis").exists()


def create_training_registry(settings: Settings) -> LocalRegistry | RedisTrainingRegistry:
    return RedisTrainingRegistry(settings) if settings.redis_url else LocalRegistry(settings.home)


class RedisTrainingRegistry:
    """A `TrainingRegistry` whose authority is Redis. Bundles are also kept in the directory."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._local = settings, LocalRegistry(settings.home)
        self._retained_versions: tuple[str, ...] = ()

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        with self._local.create_staging_directory() as directory, self._acquire_trainer_lock():
            yield directory
            with suppress(RedisUnavailableError):
                run_with_registry(self._settings, ModelRegistry.apply_retention_policy)

    def list_manifests(self) -> list[Manifest]:
        return run_with_registry(self._settings, ModelRegistry.list_manifests)

    def open(self, version: str) -> Bundle:
        return run_with_registry(self._settings, lambda registry: registry.open(version))

    def add(self, bundle: Bundle) -> None:
        """The directory gets it first, so that a failed upload does not lose the training."""
        self._local.add(bundle, self._retained_versions)
        bundle = Bundle(self._local.directory / bundle.version, bundle.manifest)
        try:
            run_with_registry(self._settings, lambda registry: registry.upload_bundle(bundle))
        except RedisUnavailableError as error:
            raise UserError(
                f"Model {bundle.version} is not published, so the current model is unchanged. "
                f"{error} Once Redis accepts it, run `nextitem models activate {bundle.directory}`."
            ) from None

    def read_activations(self) -> ActivationState:
        state = run_with_registry(self._settings, ModelRegistry.read_activations)
        self._retained_versions = state.versions
        return state

    def replace_activations(self, expected: ActivationState, new: ActivationState) -> bool:
        return run_with_registry(
            self._settings, lambda registry: registry.replace_activations(expected, new)
        )

    @contextmanager
    def _acquire_trainer_lock(self) -> Iterator[None]:
        """Serializes trainers on different machines. Losing the lock only duplicates work."""
        acquired: Future[None] = Future()
        is_finished = threading.Event()

        async def renew_lock() -> None:
            async with open_store(self._settings, timeout_seconds=_TIMEOUT_SECONDS) as store:
                lock = ModelStore(store.client).create_trainer_lock()
                if not await lock.try_acquire(_LOCK_LEASE_SECONDS):
                    typer.echo("Waiting for another trainer to finish.", err=True)
                    while not await lock.try_acquire(_LOCK_LEASE_SECONDS):
                        if is_finished.wait(0.5):
                            return
                acquired.set_result(None)
                while not is_finished.wait(_LOCK_LEASE_SECONDS / 5):
                    with suppress(RedisUnavailableError):
                        await lock.try_acquire(_LOCK_LEASE_SECONDS)
                await lock.release_lease()

        with ThreadPoolExecutor(1) as executor:
            holder = executor.submit(asyncio.run, renew_lock())
            try:
                wait([acquired, holder], return_when=FIRST_COMPLETED)
                if not acquired.done():
                    holder.result()  # raises the connection error
                yield
            finally:
                is_finished.set()
