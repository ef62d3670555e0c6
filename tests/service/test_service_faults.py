"""Faults under load. Whatever was acknowledged is stored, and nothing is stored twice."""

import json
import os
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from harness import (
    RedisServer,
    Server,
    find_free_port,
    generate_unique_id,
    get_item_ids,
    run_under_load,
    wait_until,
)


class EventLedger:
    """Posts events that are all different, and remembers each one's status."""

    def __init__(self):
        self.user = generate_unique_id()
        self.acknowledged, self.refused = [], []

    def post_event(self, http, client, iteration):
        event = {
            "user_id": f"{self.user}-{client}",
            "item_id": f"i{iteration % 50}",
            "type": f"{client}-{iteration}",
        }
        try:
            response = http.post("/events", json=event)
        except httpx.TransportError:
            return
        assert response.status_code == 200 or (
            response.status_code == 503 and response.headers["retry-after"]
        )
        (self.acknowledged if response.status_code == 200 else self.refused).append(event["type"])

    def wait_for_more(self):
        target = len(self.acknowledged) + 20
        wait_until(lambda: len(self.acknowledged) > target, 60)


@contextmanager
def assert_no_event_loss(server):
    ledger = EventLedger()
    with run_under_load(server, ledger.post_event):
        ledger.wait_for_more()
        yield ledger
        ledger.wait_for_more()
    users = [server.get(f"/users/{ledger.user}-{client}") for client in range(4)]
    stored = Counter(event["type"] for user in users for event in user["events"])
    assert set(ledger.acknowledged) <= set(stored)
    assert set(stored.values()) == {1}


@pytest.fixture(scope="module")
def private_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("faulty")) as server:
        yield server


@pytest.fixture(scope="module")
def server(private_redis, models):
    with Server(models.home, redis_url=private_redis.url) as server:
        yield server


def assert_degraded(server, ledger, trending):
    wait_until(lambda: server.get("/readyz")["degraded"] and ledger.refused)
    seconds = []
    for _ in range(10):
        started = time.monotonic()
        response = server.get(f"/recommend/{ledger.user}-0")
        seconds.append(time.monotonic() - started)
        assert (response["degraded"], response["source"]) == (True, "trending")
        assert get_item_ids(response)[0] == trending
    assert min(seconds) < 0.5  # which is how long a list would wait for Redis
    session = server.post("/recommend", {"history": ["i1"]})
    assert (session["degraded"], session["source"]) == (True, "model")
    assert server.http.get("/users/u").status_code == 503


@pytest.mark.parametrize("fault", ["killed", "paused"])
def test_while_redis_is_unavailable_lists_are_degraded_until_it_recovers(
    server, private_redis, fault
):
    server.post("/events", [{"user_id": n, "item_id": "hit"} for n in range(500)])
    with assert_no_event_loss(server) as ledger:
        assert "degraded" not in server.get("/recommend/new")
        if fault == "killed":
            private_redis.kill()
            assert_degraded(server, ledger, "hit")
            private_redis.start()
        else:
            private_redis.process.send_signal(signal.SIGSTOP)
            try:
                assert server.get("/recommend/new")["degraded"]
                assert_degraded(server, ledger, "hit")
            finally:
                private_redis.process.send_signal(signal.SIGCONT)
    assert server.get(f"/recommend/{ledger.user}-0")["source"] == "model"


def test_a_full_redis_refuses_writes_and_still_serves_lists(server, private_redis):
    with assert_no_event_loss(server) as ledger:
        private_redis.execute_command("CONFIG", "SET", "maxmemory", 1)
        try:
            wait_until(lambda: ledger.refused)
            assert server.get(f"/recommend/{ledger.user}-0")["source"] == "model"
        finally:
            private_redis.execute_command("CONFIG", "SET", "maxmemory", 0)


def test_serving_lists_writes_nothing_of_its_own(server, private_redis):
    def get_write_count():
        return private_redis.execute_command("INFO", "persistence")["rdb_changes_since_last_save"]

    def serve_lists_without_a_write():
        before = get_write_count()
        responses = [server.get(path) for _ in range(20)]
        return get_write_count() == before and all(
            "degraded" not in response for response in responses
        )

    path = f"/recommend/{server.create_user('i1')}"
    # A worker saves its counters and activity once a second, which may fall within any one try.
    assert wait_until(serve_lists_without_a_write)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_the_service_ends_and_starts_again(server, signal_number):
    server.post("/events", [{"user_id": n, "item_id": "hit"} for n in range(500)])
    with assert_no_event_loss(server):
        assert server.stop(signal_number) == (
            0 if signal_number == signal.SIGTERM else -signal_number
        )
        server.start()
        assert get_item_ids(server.get("/recommend/new"))[0] == "hit"


def test_an_emptied_redis_empties_the_trend(server, private_redis):
    server.create_user("gone")
    wait_until(lambda: "gone" in get_item_ids(server.get("/recommend/new", k=500)))
    private_redis.execute_command("FLUSHALL")
    wait_until(lambda: "gone" not in get_item_ids(server.get("/recommend/new", k=500)))


def is_port_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_workers_are_replaced_and_drain_and_never_outlive_their_parent(private_redis, tmp_path):
    with Server(tmp_path / "home", "--workers", "2", redis_url=private_redis.url) as server:
        libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert "numba" not in libraries and "onnxruntime" not in libraries
        with assert_no_event_loss(server):
            killed_pid = server.list_worker_pids()[0]
            os.kill(killed_pid, signal.SIGKILL)
            wait_until(lambda: len(set(server.list_worker_pids()) - {killed_pid}) == 2)

        body = json.dumps({"user_id": "last", "item_id": "i1"}).encode()
        head = "POST /events HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\n"
        head += f"content-length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as slow:
            slow.sendall(head.encode())
            assert b"100" in slow.recv(100)
            server.process.terminate()
            wait_until(lambda: is_port_closed(server))
            slow.sendall(body)
            assert slow.recv(100).startswith(b"HTTP/1.1 200")
        assert server.process.wait(60) == 0

        server.start()
        assert server.get_stored_item_ids("last") == ["i1"]
        server.stop(signal.SIGKILL)
        wait_until(lambda: is_port_closed(server))


@contextmanager
def start_lossy_proxy(port, target):
    """Relays to Redis. Setting the event that it yields drops the reply to the next write."""
    drop_next_reply = threading.Event()

    def relay_bytes(source, sink, is_dropping, *, requests):
        with source, suppress(OSError):
            while (data := source.recv(65536)) and (requests or not is_dropping.is_set()):
                if requests and b"user-" in data and drop_next_reply.is_set():
                    drop_next_reply.clear()
                    is_dropping.set()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept_connections(listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                redis, is_dropping = (
                    socket.create_connection(("127.0.0.1", target)),
                    threading.Event(),
                )
                threads.submit(relay_bytes, client, redis, is_dropping, requests=True)
                threads.submit(relay_bytes, redis, client, is_dropping, requests=False)

    with ThreadPoolExecutor(200) as threads, socket.create_server(("127.0.0.1", port)) as listener:
        threads.submit(accept_connections, listener)
        try:
            yield drop_next_reply
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def test_it_starts_before_redis_and_a_lost_reply_stores_nothing_twice(private_redis, tmp_path):
    port = find_free_port()
    with Server(tmp_path / "home", redis_url=f"redis://127.0.0.1:{port}") as server:
        assert server.get("/recommend/new")["degraded"]
        assert server.http.get("/readyz").status_code == 503
        with start_lossy_proxy(port, private_redis.port) as drop_next_reply:
            try:
                with assert_no_event_loss(server) as ledger:
                    for _ in range(3):
                        drop_next_reply.set()
                        wait_until(lambda: not drop_next_reply.is_set())
                        ledger.wait_for_more()
                assert server.get("/readyz")["status"] == "ready"
            finally:
                server.stop()


def test_the_embedded_redis_is_shared_and_restarted_in_a_home_with_a_long_path(tmp_path):
    home = tmp_path / ("a directory with a very long name " * 5)
    one, other = Server(home), Server(home)
    with ThreadPoolExecutor() as threads:
        starts = [threads.submit(server.start) for server in (one, other)]
    try:
        for start in starts:
            start.result()
        with assert_no_event_loss(one) as ledger:
            assert other.get_stored_item_ids(f"{ledger.user}-0") or other.get_stored_item_ids(
                f"{ledger.user}-1"
            )
            os.kill(int((home / "redis" / "redis.pid").read_text()), signal.SIGKILL)
            ledger.wait_for_more()
            other.stop()
    finally:
        one.__exit__()
        other.__exit__()
