"""The compose file and the Dockerfile, as far as they go without a container engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from contextlib import ExitStack

import pytest
import yaml
from commands import ENV, ROOT, create_client, run_command, start_process, wait_while_running
from harness import find_free_port

from nextitem.resources import get_memory_limit_bytes
from nextitem.service.settings import PREFIX, Settings

COMPOSE_FILE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
SERVICES = COMPOSE_FILE["services"]


def parse_image(build):
    """Return the last instruction of each kind in a build's target and its base stages."""
    text = (ROOT / build["context"] / build["dockerfile"]).read_text().replace("\\\n", "")
    stages = {}
    for keyword, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if keyword == "FROM":
            base, _, name = rest.split()
            stages[name] = dict(stages.get(base, {}))
        elif stages:
            stages[name][keyword] = rest
    return stages[build["target"]]


class LocalService:
    """A service as a local process, with a directory for its volume and free loopback ports."""

    def __init__(self, name, directory, ports):
        service = SERVICES[name]
        instructions = parse_image(service["build"]) if "build" in service else {}
        volume = service.get("volumes", [name])[0].split(":")[0]
        self.cwd = directory / f"{name}-container"
        self.cwd.mkdir()
        (directory / volume).mkdir(exist_ok=True)
        self._replacements = {"/data": str(directory / volume), "//redis:": "//127.0.0.1:", **ports}
        self._replacements["0.0.0.0"] = "127.0.0.1"

        command = service["command"]
        command = shlex.split(command) if isinstance(command, str) else command
        entrypoint = service.get("entrypoint") or json.loads(instructions.get("ENTRYPOINT", "[]"))
        self.command = list(map(self._localize, entrypoint + command))

        env = dict(pair.split("=") for pair in instructions.get("ENV", "").split())
        env.pop(
            "NUMBA_CACHE_DIR", None
        )  # a directory of the image's, which is not ours to make here
        env |= {key: value for key, value in service.get("environment", {}).items() if value}
        self.env = ENV | {key: self._localize(value) for key, value in env.items()}
        self.env["PATH"] = f"{sysconfig.get_path('scripts')}:{ENV['PATH']}"

        if "healthcheck" in service:
            self._check = ["sh", "-c", service["healthcheck"]["test"][1]]
        else:
            self._check = json.loads(instructions.get("HEALTHCHECK", "CMD []").partition("CMD")[2])

    def _localize(self, text):
        text = text.replace("$$", "$")  # compose's escape
        return re.sub(
            "|".join(map(re.escape, self._replacements)), lambda m: self._replacements[m[0]], text
        )

    def start(self, *more):
        return start_process(*self.command, *more, cwd=self.cwd, env=self.env)

    def is_healthy(self):
        check = list(map(self._localize, self._check))
        return subprocess.run(check, env=self.env, capture_output=True).returncode == 0


def test_compose_accepts_the_file():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    is_installed = shutil.which(compose[0]) and not subprocess.call([*compose, "version"])
    if not is_installed and not os.environ.get("CI"):
        pytest.skip("Docker Compose is not installed")
    profiles = ("--profile", "demo", "--profile", "replicas")
    listed = run_command(*compose, *profiles, "config", "--services", cwd=ROOT).stdout
    assert set(listed.split()) == {"redis", "trainer", "service", "replica", "demo"}


def test_only_the_service_is_published_and_only_to_this_machine():
    ports = {name: service["ports"] for name, service in SERVICES.items() if "ports" in service}
    assert ports == {"service": ["127.0.0.1:8000:8000"], "replica": ["127.0.0.1:8001:8000"]}
    assert SERVICES["service"]["environment"]["NEXTITEM_ALLOW_NO_KEY"] == "subnet"
    assert SERVICES["redis"]["networks"] == ["storage"]
    assert COMPOSE_FILE["networks"]["storage"]["internal"]


def test_no_volume_is_shared():
    volumes = [v.split(":")[0] for service in SERVICES.values() for v in service.get("volumes", ())]
    assert sorted(volumes) == ["events", "models"]


def test_a_windows_checkout_keeps_the_scripts_as_they_are(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    script = "scripts/install-cpu-torch"
    run_command(
        "git",
        "-c",
        "core.autocrlf=true",
        "checkout-index",
        f"--prefix={tmp_path}/",
        script,
        cwd=ROOT,
    )
    assert b"\r" not in (tmp_path / script).read_bytes()


def test_nothing_runs_as_root():
    users = {
        service.get("user") or parse_image(service["build"])["USER"]
        for service in SERVICES.values()
    }
    assert users == {"redis", "10001"}


def test_every_setting_reaches_the_service():
    settings = {PREFIX + name.upper() for name in Settings.model_fields} - {"NEXTITEM_HOME"}
    assert set(SERVICES["service"]["environment"]) == settings


@pytest.mark.skipif(not shutil.which("redis-server"), reason="compose runs redis-server by name")
def test_the_stack_starts_empty_takes_events_and_learns(tmp_path):
    ports = {"6379": str(find_free_port()), "8000": str(find_free_port())}
    redis, trainer, service, demo = (
        LocalService(name, tmp_path, ports) for name in ("redis", "trainer", "service", "demo")
    )
    on_loopback = ("--bind", "127.0.0.1", "--port", ports["6379"])
    training_options = ("--steps", 40, "--width", 32, "--window", 16)
    events = [
        {"user_id": f"u{user}", "item_id": f"i{(user + step) % 30}"}
        for user in range(90)
        for step in range(6)
    ]
    with ExitStack() as stack, create_client(ports["8000"]) as http:
        store = stack.enter_context(redis.start(*on_loopback))
        wait_while_running(redis.is_healthy, store)
        maxmemory = run_command("redis-cli", "-p", ports["6379"], "config", "get", "maxmemory")
        assert maxmemory.stdout.split() == ["maxmemory", str(get_memory_limit_bytes() // 2)]
        assert not service.is_healthy()
        processes = [
            stack.enter_context(process)
            for process in (service.start(), trainer.start(*training_options))
        ]
        wait_while_running(service.is_healthy, *processes)
        assert http.get("/recommend/u0").json()["items"] == []

        assert http.post("/events", json=events).json()["accepted"] == len(events)
        wait_while_running(
            lambda: http.get("/recommend/u0").json()["source"] == "model", *processes
        )
        assert http.get("/recommend/u0").json()["items"][0]["item_id"] == "i6"

        store.kill()
        store.wait()
        wait_while_running(redis.is_healthy, stack.enter_context(redis.start(*on_loopback)))
        stored_events = wait_while_running(
            lambda: http.get("/users/u0").json().get("events"), *processes
        )
        assert len(stored_events) == 6

        assert "in use" in run_command(*demo.command, cwd=demo.cwd, env=demo.env, status=1).stderr
        assert http.get("/items/sim-120").status_code == 404
        shutil.rmtree(demo.cwd / "shop")
        loaded = run_command(
            *demo.command, cwd=demo.cwd, env=demo.env | {"NEXTITEM_KEY_PREFIX": "empty"}
        )
        assert "90,000" in loaded.stdout + loaded.stderr
