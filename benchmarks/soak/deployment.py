"""The processes of the soak run: a cluster with replicas, two services and a trainer."""

import os
import resource
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from benchmarks.processes import NEXTITEM, find_unused_port, get_memory_megabytes

SLOT_RANGES = [(0, 5460), (5461, 10922), (10923, 16383)]
NODE_TIMEOUT_MILLISECONDS = 3_000
SHOP_OPTIONS = (
    "--users",
    "300",
    "--items",
    "240",
    "--events",
    "6000",
)  # small, for frequent new models
TRAINING_OPTIONS = ("--steps", "10", "--width", "32", "--window", "16")


def wait_until(
    description: str, condition: Callable[[], object], timeout_seconds: float = 420
) -> None:
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(redis.RedisError, httpx.HTTPError):
            if condition():
                return
        time.sleep(0.25)
    raise TimeoutError(f"Timed out after {timeout_seconds:g} s waiting for {description}.")


class ManagedProcess:
    """A process that can be killed and restarted. All of its runs append to one log."""

    def __init__(self, directory: Path, command: Sequence[object], env: Mapping[str, str]) -> None:
        directory.mkdir()
        self.name, self.log = directory.name, directory / "output.log"
        self._command, self._env = list(map(str, command)), env

    def start(self) -> None:
        self.popen = subprocess.Popen(
            self._command, env=self._env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        # Through a pipe, so that logging continues while the process's disk is full.
        threading.Thread(target=self._copy_output, args=(self.popen.stdout,), daemon=True).start()

    def _copy_output(self, output: Any) -> None:
        with output, self.log.open("ab", buffering=0) as log:
            log.writelines(output)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()

    @contextmanager
    def simulate_full_disk(self) -> Iterator[None]:
        """Limit the files of this process and its children to 1 KiB, by RLIMIT_FSIZE."""
        pid = self.popen.pid
        original_limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1024, original_limits[1]))
        yield
        if self.popen.poll() is None:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, original_limits)

    def get_memory_megabytes(self) -> int:
        with suppress(OSError):
            return round(get_memory_megabytes(self.popen.pid))
        return 0


class RedisNode(ManagedProcess):
    def __init__(self, directory: Path) -> None:
        self.port, self.bus_port = find_unused_port(), find_unused_port()
        options = {
            "bind": "127.0.0.1",
            "port": self.port,
            "dir": directory,
            "save": "",
            "appendonly": "yes",
            "appendfsync": "always",
            "repl-diskless-sync-delay": 0,
            "cluster-enabled": "yes",
            "cluster-port": self.bus_port,
            "cluster-node-timeout": NODE_TIMEOUT_MILLISECONDS,
        }
        arguments = [
            argument for name, value in options.items() for argument in (f"--{name}", value)
        ]
        program = shutil.which("redis-server") or "valkey-server"
        super().__init__(directory, [program, *arguments], os.environ)
        self.client = redis.Redis(
            "127.0.0.1", self.port, protocol=2, socket_timeout=5, retry=Retry(NoBackoff(), 0)
        )

    def run_cluster_command(self, *arguments: object) -> Any:
        return self.client.execute_command("CLUSTER", *arguments)  # type: ignore[no-untyped-call]

    def is_primary(self) -> bool:
        return bool(self.client.info("replication")["role"] == "master")


class ServiceProcess(ManagedProcess):
    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        port = find_unused_port()
        self.url = f"http://127.0.0.1:{port}"
        env = {**env, "NEXTITEM_HOME": str(directory / "home")}
        super().__init__(directory, [*NEXTITEM, "serve", "--port", port], env)

    def request_json(self, method: str, path: str, **request: Any) -> Any:
        response = httpx.request(method, self.url + path, timeout=30, trust_env=False, **request)
        return response.raise_for_status().json()


class Deployment:
    """Every process has its own directory."""

    def __init__(self, directory: Path) -> None:
        self.nodes = [RedisNode(directory / f"redis-{n}") for n in range(2 * len(SLOT_RANGES))]
        inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("NEXTITEM_")}
        self._env = inherited | {"NEXTITEM_REDIS_URL": f"redis://127.0.0.1:{self.nodes[0].port}"}
        self.services = [ServiceProcess(directory / f"service-{n}", self._env) for n in (1, 2)]
        self.trainer = ManagedProcess(
            directory / "trainer",
            [*NEXTITEM, "train", "--watch", *TRAINING_OPTIONS],
            self._env | {"NEXTITEM_HOME": str(directory / "trainer" / "home")},
        )
        self._directory = directory

    def run_command(self, *arguments: object) -> None:
        """Run `nextitem` with a separate data directory, as on another machine."""
        env = self._env | {"NEXTITEM_HOME": str(self._directory / "client")}
        subprocess.run([*NEXTITEM, *map(str, arguments)], env=env, check=True, capture_output=True)

    @contextmanager
    def start(self) -> Iterator[None]:
        with ExitStack() as stack:

            def start_processes(processes: Sequence[ManagedProcess]) -> None:
                for process in processes:
                    process.start()
                    stack.callback(process.kill)

            start_processes(self.nodes)
            self._form_cluster()
            shop = self._directory / "shop"
            self.run_command("simulate", shop, *SHOP_OPTIONS)
            self.run_command("import", shop / "events.csv", "--items", shop / "items.csv")
            start_processes([self.trainer, *self.services])
            self.wait_until_healthy()
            yield

    def wait_until_healthy(self) -> None:
        wait_until("each primary to have a replica", self._is_cluster_healthy)
        wait_until("both services to serve the current model", self._are_services_ready)

    def _form_cluster(self) -> None:
        primaries, replicas = self.nodes[: len(SLOT_RANGES)], self.nodes[len(SLOT_RANGES) :]
        wait_until("Redis to start", lambda: all(node.client.ping() for node in self.nodes))
        for epoch, (node, slots) in enumerate(zip(primaries, SLOT_RANGES, strict=True), start=1):
            node.run_cluster_command("ADDSLOTSRANGE", *slots)
            node.run_cluster_command("SET-CONFIG-EPOCH", epoch)
        for node in self.nodes[1:]:
            node.run_cluster_command(
                "MEET", "127.0.0.1", self.nodes[0].port, self.nodes[0].bus_port
            )
        pairs = list(zip(replicas, primaries, strict=True))
        wait_until(
            "the nodes to meet",
            lambda: all(
                node.run_cluster_command("REPLICATE", primary.run_cluster_command("MYID"))
                for node, primary in pairs
            ),
        )
        wait_until("each primary to have a replica", self._is_cluster_healthy)

    def _is_cluster_healthy(self) -> bool:
        links = [node.client.info("replication").get("master_link_status") for node in self.nodes]
        views = [node.run_cluster_command("NODES") for node in self.nodes]
        return (
            links.count("up") == len(SLOT_RANGES)
            and all(
                b"fail" not in view and view.count(b"slave") == len(SLOT_RANGES) for view in views
            )
            and all(b"cluster_state:ok" in node.run_cluster_command("INFO") for node in self.nodes)
        )

    def _are_services_ready(self) -> bool:
        current = self.services[0].request_json("GET", "/models")["current"]
        states = [service.request_json("GET", "/readyz") for service in self.services]
        return bool(current) and all(
            state["model_version"] == current and not state["degraded"] for state in states
        )
