"""Clients that post events and request lists, and a record of what was acknowledged."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from random import Random
from typing import Any, NamedTuple

import httpx

from benchmarks.soak.deployment import ServiceProcess

CLIENT_COUNT = 8
USER_COUNT = 300
ITEM_COUNT = 200
SOLD_OUT = [f"sim-{n}" for n in range(0, ITEM_COUNT, 10)]
CURRENCIES = ("EUR", "JPY")
ORDER_PROBABILITY = 0.3  # after a list
REFUND_PROBABILITY = 0.3  # after an order


class RequestResult(NamedTuple):
    start_time: float
    request_type: str  # "event" or "list"
    outcome: str  # "ok", "degraded", "503", "no_response", or "error"
    seconds: float


class LoadGenerator:
    def __init__(self, services: Sequence[ServiceProcess], rate: float, seed: int) -> None:
        self._services, self._rate, self._seed = services, rate, seed
        self.results: list[RequestResult] = []
        self.errors: list[str] = []
        self.versions: set[str] = set()
        # By user, as (event id, item): all that was sent, and the part that was acknowledged.
        self._sent: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._acknowledged: dict[str, set[tuple[str, str]]] = defaultdict(set)

    @contextmanager
    def run(self) -> Iterator[None]:
        stop_event = threading.Event()
        clients = [
            threading.Thread(target=self._run_client, args=(n, stop_event))
            for n in range(CLIENT_COUNT)
        ]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            stop_event.set()
            for client in clients:
                client.join()

    def audit_service(self, service: ServiceProcess) -> dict[str, Any]:
        """Compare the stored events with those that were sent, and `/stats` with their sum."""
        totals = Counter(acknowledged=0, lost=0, duplicated=0, never_sent=0)
        expected_revenue: Counter[str] = Counter()
        with httpx.Client(base_url=service.url, timeout=30, trust_env=False) as http:
            for user, sent in self._sent.items():
                events = http.get(f"/users/{user}").raise_for_status().json()["events"]
                stored = Counter((event["event_id"], event["item_id"]) for event in events)
                totals["acknowledged"] += len(self._acknowledged[user])
                totals["lost"] += len(self._acknowledged[user].difference(stored))
                totals["duplicated"] += stored.total() - len(stored)
                totals["never_sent"] += len(set(stored) - sent)
                expected_revenue.update(_sum_revenue(events))
        reported_revenue: Counter[str] = Counter()
        for row in service.request_json("GET", "/stats")["shelves"]:
            reported_revenue.update(row["revenue_by_currency"])
        return {**totals, "expected_revenue": +expected_revenue, "revenue": reported_revenue}

    def _run_client(self, number: int, stop_event: threading.Event) -> None:
        random = Random(f"{self._seed}-{number}")
        with httpx.Client(timeout=10, trust_env=False) as http:
            for sequence_number in count():
                if stop_event.wait(random.expovariate(self._rate / CLIENT_COUNT)):
                    return
                user = f"soak-{random.randrange(USER_COUNT)}"
                event: dict[str, Any] = {"user_id": user, "event_id": f"{number}-{sequence_number}"}
                if random.random() < 0.5:
                    item = f"sim-{random.randrange(ITEM_COUNT)}"
                    self._post_event(http, random, event | {"item_id": item})
                    continue
                body = self._request_list(http, random.choice(self._services), user)
                if body and not body.get("degraded") and random.random() < ORDER_PROBABILITY:
                    event["item_id"] = random.choice(body["items"])["item_id"]
                    self._post_order(http, random, event, body["recommendation_id"])

    def _post_order(
        self, http: httpx.Client, random: Random, event: dict[str, Any], recommendation_id: str
    ) -> None:
        """Post a purchase from a list, and sometimes a refund, which may exceed it."""
        line = event | {"order_id": event["event_id"], "currency": random.choice(CURRENCIES)}
        purchase = {"type": "purchase", "recommendation_id": recommendation_id}
        self._post_event(http, random, line | purchase | {"value": random.randint(1, 100)})
        if random.random() < REFUND_PROBABILITY:
            refund = {"type": "refund", "event_id": f"{event['event_id']}-refund"}
            self._post_event(http, random, line | refund | {"value": random.randint(1, 100)})

    def _post_event(self, http: httpx.Client, random: Random, event: dict[str, Any]) -> None:
        """Retry on the other service if the first fails, as a load balancer would."""
        user, identity = event["user_id"], (event["event_id"], event["item_id"])
        self._sent[user].add(identity)
        for service in random.sample(self._services, 2):
            if self._send_request(http, "event", "POST", f"{service.url}/events", json=event):
                self._acknowledged[user].add(identity)
                return

    def _request_list(self, http: httpx.Client, service: ServiceProcess, user: str) -> Any:
        if body := self._send_request(http, "list", "GET", f"{service.url}/recommend/{user}"):
            items = {item["item_id"] for item in body["items"]}
            if body["model_version"]:
                self.versions.add(body["model_version"])
            is_starting = not items and body.get("degraded")  # the service is not ready
            if items.intersection(SOLD_OUT) or (len(items) != 10 and not is_starting):
                self.errors.append(f"A list had the items {sorted(items)}.")
        return body

    def _send_request(
        self, http: httpx.Client, request_type: str, method: str, url: str, **body: Any
    ) -> Any:
        """Return the response's JSON, or None if the request failed."""
        start_time, result = time.monotonic(), None
        try:
            response = http.request(method, url, **body)
        except httpx.TransportError:
            outcome = "no_response"
        else:
            if response.status_code == 200:
                result = response.json()
                outcome = "degraded" if result.get("degraded") else "ok"
            elif response.status_code == 503:
                outcome = "503"
            else:
                outcome = "error"
                self.errors.append(f"{method} {url} got {response.status_code}: {response.text}")
        self.results.append(
            RequestResult(start_time, request_type, outcome, time.monotonic() - start_time)
        )
        return result


def _sum_revenue(events: Sequence[dict[str, Any]]) -> Counter[str]:
    """Return one user's net revenue by currency. Each order has one line and at most one refund."""
    refunds = {event["order_id"]: event["value"] for event in events if event["type"] == "refund"}
    revenue: Counter[str] = Counter()
    for event in events:
        if event["type"] == "purchase":
            revenue[event["currency"]] += max(0, event["value"] - refunds.get(event["order_id"], 0))
    return revenue
