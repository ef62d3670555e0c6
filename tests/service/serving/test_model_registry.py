"""The model authority, with homes that share only Redis, and with no Redis URL."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
import redis
from harness import (
    RedisServer,
    Server,
    find_free_port,
    generate_unique_id,
    get_item_ids,
    publish_models,
    wait_until,
)
from typer.testing import CliRunner

from nextitem.cli import app
from nextitem.errors import UserError
from nextitem.jobs.models import create_training_registry, run_with_registry
from nextitem.model.bundle.activations import MAX_RETAINED_VERSIONS
from nextitem.model.bundle.bundle import Bundle, CorruptBundleError, read_manifest
from nextitem.model.bundle.manifest import PromotionDecision
from nextitem.model.bundle.registry import LocalRegistry
from nextitem.service.serving import model_registry
from nextitem.service.serving.model_registry import ModelRegistry
from nextitem.service.settings import Settings
from nextitem.service.storage import RedisUnavailableError
from nextitem.service.storage.model_store import ModelStore
from nextitem.service.storage.redis.client import RedisClient
from nextitem.training import pipeline


@pytest.fixture
def create_machine(shared_redis, tmp_path):
    """Return the settings of a named machine. Each has its own home, and all have one Redis."""
    shared = {"redis_url": shared_redis.url, "key_prefix": generate_unique_id("m")}
    return lambda name, **changes: Settings(home=tmp_path / name, **shared | changes)


@pytest.fixture
def publish_model(models):
    """Publish a copy of a real bundle as the end of a training does, and return its version."""

    def publish(settings, number, promoted=True):
        registry, version = create_training_registry(settings), f"20260101-0000{number:02}-0abcd"
        with registry.create_staging_directory() as staging:
            directory = shutil.copytree(models.home / "models" / models.small, staging / "built")
            manifest = read_manifest(directory)
            changes = {
                "version": version,
                "created": manifest.created.replace(microsecond=number),
                "data": manifest.data.model_copy(update={"events": 1000 + number}),
            }
            bundle = Bundle(directory, manifest.model_copy(update=changes))
            pipeline._publish_bundle(
                bundle, PromotionDecision(promoted=promoted, reason=""), registry, None
            )
        return version

    return publish


def run_command(settings, *arguments):
    names = ("home", "redis_url", "key_prefix")
    env = {f"NEXTITEM_{name.upper()}": str(getattr(settings, name) or "") for name in names}
    return CliRunner().invoke(app, list(map(str, arguments)), env=env)


def get_overview(settings):
    return run_with_registry(settings, ModelRegistry.get_overview)


def open_current(settings):
    return run_with_registry(settings, ModelRegistry.open_current)


def list_bundle_keys(server, settings):
    return server.execute_command("KEYS", f"{settings.key_prefix}:{{models}}:bundle:*")


@pytest.mark.parametrize("changes", [{}, {"redis_url": None}], ids=["redis", "directory"])
def test_rollback_returns_to_each_valid_earlier_version(create_machine, publish_model, changes):
    machine = create_machine("trainer", **changes)
    first, second, third = (publish_model(machine, number) for number in (1, 2, 3))
    assert get_overview(machine).previous == second
    assert second in run_command(machine, "models", "rollback").stdout
    assert first in run_command(machine, "models", "rollback").stdout
    assert "no earlier model" in run_command(machine, "models", "rollback").stderr
    assert run_command(machine, "models", "activate", third).exit_code == 0
    assert get_overview(machine).activations.versions == (third, first)
    assert "There is no model" in run_command(machine, "models", "activate", "absent").stderr


def test_a_corrupt_bundle_is_not_activated_and_rollback_skips_it(create_machine, publish_model):
    machine = create_machine("trainer", redis_url=None)
    first, second, third = (publish_model(machine, number) for number in (1, 2, 3))
    (machine.home / "models" / second / "model.onnx").write_text("truncated")
    assert "damaged" in run_command(machine, "models", "activate", second).stderr
    overview = get_overview(machine)
    assert (overview.activations.current, overview.previous) == (third, first)
    assert first in run_command(machine, "models", "rollback").stdout


def test_a_replica_with_an_empty_home_follows_every_machine(
    create_machine, publish_model, create_service
):
    trainer, laptop, replica = map(create_machine, ("trainer", "laptop", "replica"))
    first = publish_model(trainer, 1)
    with create_service(replica.home, key_prefix=replica.key_prefix) as server:

        def wait_for_version(version):
            wait_until(lambda: server.get("/readyz")["model_version"] == version)

        assert server.get("/readyz")["model_version"] == first
        assert get_item_ids(server.post("/recommend", {"history": ["i1", "i2"]}))[0] == "i3"
        second = publish_model(trainer, 2)
        wait_for_version(second)
        assert first in run_command(laptop, "models", "rollback").stdout
        wait_for_version(first)
        assert "Rolled back." in run_command(trainer, "models", "list").stdout

        assert server.post(f"/models/{second}/activate", None) == {"current": second}
        wait_for_version(second)
        response = server.get("/models")
        assert (response["previous"], response["damaged"]) == (first, {})
        actions = [entry["action"] for entry in response["history"]]
        assert actions == ["activated", "rolled_back", "trained", "trained"]
        responses = [server.http.post("/models/rollback", params={"from": second}) for _ in "12"]
        assert [response.status_code for response in responses] == [200, 409]
        assert server.http.post("/models/%2E%2E/activate").status_code == 404

        offline = create_machine("offline", redis_url=None)
        third = publish_model(offline, 3)
        assert run_command(laptop, "models", "activate", offline.home).exit_code == 0
        wait_for_version(third)


def test_serve_never_publishes_its_home(create_machine, publish_model, create_service):
    live, trial = create_machine("live"), create_machine("trial", redis_url=None)
    live_version, trial_version = publish_model(live, 1), publish_model(trial, 2)
    with create_service(trial.home, key_prefix=live.key_prefix, publish=False) as server:
        assert server.get("/readyz")["model_version"] == live_version
        assert [model["version"] for model in server.get("/models")["models"]] == [live_version]
        assert server.http.post(f"/models/{trial_version}/activate").status_code == 404
    assert get_overview(live).activations.versions == (live_version,)
    assert LocalRegistry(trial.home).get_current_version() == trial_version


def test_a_second_key_prefix_in_the_same_home_has_no_model(create_machine, publish_model):
    publish_model(create_machine("shared"), 1)
    other_shop = create_machine("shared", key_prefix=generate_unique_id("other"))
    assert open_current(other_shop) is None
    assert run_command(other_shop, "models", "list", "--json").stdout.strip() == "[]"


@pytest.mark.parametrize("changes", [{}, {"redis_url": None}], ids=["redis", "directory"])
def test_activate_copies_a_bundle_from_a_path(create_machine, publish_model, tmp_path, changes):
    source, target = create_machine("source", redis_url=None), create_machine("target", **changes)
    version = publish_model(source, 1)
    path = (source.home / "models" / version).rename(tmp_path / "my model")
    assert version in run_command(target, "models", "activate", path).stdout
    assert open_current(target).directory == target.home / "models" / version

    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(manifest | {"seed": 7}))
    assert "A different model" in run_command(target, "models", "activate", path).stderr
    (path / "manifest.json").write_text(json.dumps(manifest | {"version": "../outside"}))
    assert "damaged" in run_command(target, "models", "activate", path).stderr


def test_train_on_a_much_smaller_file_does_not_replace_the_published_model(
    create_machine, publish_model, tmp_path
):
    trainer, path = create_machine("trainer"), tmp_path / "small.csv"
    current = publish_model(trainer, 1)

    def train_on_file(user_count):
        rows = (
            f"u{user},x{(user + step) % 30}\n" for user in range(user_count) for step in range(5)
        )
        path.write_text("user_id,item_id\n" + "".join(rows))
        return run_command(trainer, "train", path, "--steps", 5).stdout

    output = train_on_file(20)
    rejected = get_overview(trainer).manifests[0].version
    assert f"run `nextitem models activate {rejected}`" in output
    assert get_overview(trainer).activations.current == current
    assert "is now current" in train_on_file(200)
    assert run_command(create_machine("laptop"), "models", "activate", rejected).exit_code == 0


def test_open_downloads_to_a_temporary_directory_if_the_home_is_not_writable(
    create_machine, publish_model
):
    version, replica = publish_model(create_machine("trainer"), 1), create_machine("replica")
    replica.home.touch()  # root could write to a read-only directory, but not below a file
    assert open_current(replica).version == version


def test_redis_retains_few_bundles_and_remembers_a_rollback(
    create_machine, publish_model, shared_redis, monkeypatch
):
    trainer = create_machine("trainer")
    publish_model(trainer, 1), publish_model(trainer, 2)
    run_command(create_machine("laptop"), "models", "rollback")
    for number in range(3, 4 + MAX_RETAINED_VERSIONS):
        publish_model(trainer, number, promoted=False)
    assert len(list_bundle_keys(shared_redis, trainer)) == 1 + MAX_RETAINED_VERSIONS
    assert get_overview(trainer).activations.get_rolled_back_event_count() == 1002

    monkeypatch.setattr(model_registry, "_MAX_RETAINED_BYTES", 1)
    publish_model(trainer, 20)
    assert len(list_bundle_keys(shared_redis, trainer)) == 2
    assert get_overview(trainer).activations.get_rolled_back_event_count() is None


def test_an_interrupted_upload_is_invisible_and_expires(
    create_machine, publish_model, shared_redis, monkeypatch
):
    trainer, write = create_machine("trainer"), RedisClient.write
    first = publish_model(trainer, 1)

    async def interrupt_at_manifest(client, commands):
        if "manifest.json:0" in commands[0]:
            raise KeyboardInterrupt
        return await write(client, commands)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RedisClient, "write", interrupt_at_manifest)
        publish_model(trainer, 2)
    assert [manifest.version for manifest in get_overview(trainer).manifests] == [first]
    keys = list_bundle_keys(shared_redis, trainer)
    ttls = sorted(shared_redis.execute_command("TTL", key) for key in keys)
    assert ttls[0] == -1 < ttls[1]


def test_a_corrupt_copy_is_rejected_and_replaced_from_a_valid_one(
    create_machine, publish_model, shared_redis
):
    trainer, replica = create_machine("trainer"), create_machine("replica")
    version = publish_model(trainer, 1)
    (key,) = list_bundle_keys(shared_redis, trainer)
    shared_redis.execute_command("HSET", key, "model.onnx:0", "changed")
    with pytest.raises(CorruptBundleError, match="damaged in Redis"):
        open_current(replica)
    assert "damaged in Redis" in run_command(replica, "models", "list").stdout

    assert run_command(trainer, "models", "activate", version).exit_code == 0
    assert open_current(replica).version == version
    (replica.home / "models" / version / "model.onnx").write_text("truncated")
    assert "model.onnx is missing or changed" in get_overview(replica).damaged[version]
    assert open_current(replica).version == version


@pytest.mark.parametrize("is_limit_known", [True, False])
def test_a_full_redis_keeps_the_current_model_and_allows_a_rollback(
    create_machine, publish_model, tmp_path, monkeypatch, is_limit_known
):
    if not is_limit_known:
        monkeypatch.setattr(ModelStore, "read_memory_limits", AsyncMock(return_value=(1e12, 1e12)))
    with RedisServer(tmp_path) as server:
        trainer, other = (
            create_machine(name, redis_url=server.url) for name in ("trainer", "other")
        )
        first, second = publish_model(trainer, 1), publish_model(trainer, 2)
        server.execute_command("CONFIG", "SET", "maxmemory", 1)
        with pytest.raises(UserError, match="is not published"):
            publish_model(trainer, 3)
        assert open_current(other).version == second
        assert first in run_command(other, "models", "rollback").stdout
        assert not any(b"000003" in key for key in list_bundle_keys(server, trainer))

        server.execute_command("CONFIG", "SET", "maxmemory", 0)
        unpublished = LocalRegistry(trainer.home).list_versions()[-1]
        assert run_command(trainer, "models", "activate", unpublished).exit_code == 0
        assert open_current(other).version == unpublished


def test_trainers_on_two_machines_run_one_after_the_other(create_machine, publish_model):
    with ThreadPoolExecutor() as executor:
        versions = list(executor.map(lambda n: publish_model(create_machine(f"m{n}"), n), (1, 2)))
    state = get_overview(create_machine("other")).activations
    assert sorted(state.versions) == versions
    assert [entry.replaced for entry in state.history] == [None, state.versions[1]]


def test_commands_fail_while_redis_is_unreachable(create_machine, publish_model):
    machine = create_machine("trainer", redis_url=f"redis://127.0.0.1:{find_free_port()}")
    with pytest.raises(RedisUnavailableError):
        publish_model(machine, 1)
    for arguments in ["list", "--json"], ["rollback"]:
        result = run_command(machine, "models", *arguments)
        assert (result.exit_code, result.stdout) == (1, "")


def test_serve_recommends_nothing_until_it_has_read_the_catalogue(models, trained_home, tmp_path):
    with RedisServer(tmp_path) as store, Server(trained_home, redis_url=store.url) as server:
        server.put_items({"item_id": "i3", "available": False})
        server.stop()
        store.kill()
        server.start()
        assert server.http.get("/readyz").status_code == 503
        assert server.post("/recommend", {"history": ["i1", "i2"]})["items"] == []

        store.start()
        wait_until(lambda: server.http.get("/readyz").status_code == 200)
        response = server.post("/recommend", {"history": ["i1", "i2"]})
        assert response["model_version"] == models.small
        assert "i3" not in get_item_ids(response)

        with redis.Redis.from_url(store.url) as client:
            client.replicaof("127.0.0.1", find_free_port())
        wait_until(lambda: server.get("/readyz")["degraded"])
        assert "read-only replica" in server.log


def test_migrate_models_publishes_a_format_1_home_once(create_machine, publish_model):
    fixture = Path(__file__).parents[2] / "model" / "format-1"
    version, old = read_manifest(fixture).version, create_machine("old")
    shutil.copytree(fixture, old.home / "models" / version)
    (old.home / "models" / "current").write_text(f"{version}\n")
    publish_models(old)
    assert open_current(create_machine("new")).manifest.format == 1
    newer = publish_model(create_machine("trainer"), 1)
    publish_models(old)
    assert get_overview(old).activations.versions == (newer, version)
