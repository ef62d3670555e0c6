import os
import random
import shutil
from types import SimpleNamespace

import pytest
from filelock import FileLock
from harness import RedisServer, Server, generate_unique_id
from playwright.sync_api import sync_playwright

from nextitem.model.bundle.registry import LocalRegistry


def create_item_sequences(items, users):
    """Each user views consecutive items from a random start, so the next item is known."""
    starts = random.Random(0).choices(range(items), k=users)
    return [[f"i{(start + step) % items}" for step in range(8)] for start in starts]


@pytest.fixture(scope="session")
def models(tmp_path_factory, make_model):
    """A home with a 1,000-item model, and a well-trained 50-item one that is current.

    The first worker to ask trains them, and each takes a copy.
    """
    base = tmp_path_factory.getbasetemp()
    trained_directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    with FileLock(f"{trained_directory}.lock"):
        if not trained_directory.exists():
            make_model(base / "models", create_item_sequences(1000, 1200), steps=3)
            make_model(base / "models", create_item_sequences(50, 400), steps=80)
            (base / "models").rename(trained_directory)
    home = shutil.copytree(trained_directory, tmp_path_factory.mktemp("models") / "home")
    small, large = (manifest.version for manifest in LocalRegistry(home).list_manifests())
    return SimpleNamespace(home=home, large=large, small=small)


@pytest.fixture
def trained_home(models, tmp_path):
    return shutil.copytree(models.home, tmp_path / "home")


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), fsync="no") as server:
        yield server


@pytest.fixture(scope="session")
def create_service(shared_redis):
    """Makes a server with its own, empty data."""

    def create_server(home, *arguments, **settings):
        settings = {
            "redis_url": shared_redis.url,
            "key_prefix": generate_unique_id("t"),
            **settings,
        }
        return Server(home, *arguments, **settings)

    return create_server


@pytest.fixture(scope="session")
def trained_server(create_service, models):
    """The 50-item model, with a catalogue in which each item has one of five colours."""
    colours = ["red", "green", "blue", "black", "white"]
    with create_service(models.home) as server:
        server.put_items(
            *(
                {"item_id": f"i{n}", "title": f"Thing {n}", "categories": [colours[n % 5]]}
                for n in range(50)
            )
        )
        yield server


# Playwright keeps an event loop running, which tests in other modules could not share.
@pytest.fixture(scope="module")
def browser():
    """Chromium, which can resolve no host but the loopback address."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is missing.")
    arguments = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--disable-quic",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
        "--no-first-run",
        "--no-proxy-server",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=arguments)
