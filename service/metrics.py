"""Prometheus metrics that cost a request a few dictionary updates.

Each worker counts in plain dictionaries. With several workers, each also keeps its counts in a
file of a shared directory, and a scrape adds the files up. A dead worker's file stays, so totals
never fall. prometheus_client's own multi-process counters add 3.5 to 5.6 µs to a request, about
a tenth of the CPU time of posting an event.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from uuid import uuid4

import orjson
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from pydantic import BaseModel, Field

from nextitem.model.bundle.manifest import Manifest

Series = tuple[str, ...]  # a name, then its labels' values

_LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_BUCKET_LABELS = (*map(str, _LATENCY_BOUNDS), "+Inf")
_REQUEST_LABELS = ("method", "route", "status")
_COUNTERS = {
    "events": ("Events stored.", ()),
    "duplicate_events": ("Events that were stored already.", ()),
    "too_old_events": ("Events older than all of a full history, and so not stored.", ()),
    "conflicting_events": ("Duplicate order lines whose totals differ from the stored line's.", ()),
    "suppressed_events": ("Events of erased users, which were not stored.", ()),
    "refused_event_requests": ("Event requests that got a 5xx status.", ()),
    "messages_without_product": ("Segment's messages that named no product.", ()),
    "rejected_messages": ("Invalid messages in Segment's batches.", ()),
    "unknown_item_events": ("Stored events whose item the model has not learned.", ()),
    "recommendations": ("Lists served.", ("model_version", "source")),
    "fallback_recommendations": ("Trending lists served as a fallback.", ()),
    "degraded_recommendations": ("Lists served while Redis was unavailable.", ()),
    "clicks": ("Lists that their user acted on.", ("model_version", "source")),
    "shelf_lists": ("Lists served.", ("shelf",)),
    "shelf_clicks": ("Lists that their user acted on.", ("shelf",)),
    "shelf_purchases": ("Purchases that name a list.", ("shelf",)),
    "shelf_revenue": ("The value of those purchases.", ("shelf", "currency")),
    "shelf_refunded": ("The part of that value that was refunded.", ("shelf", "currency")),
    "refused_models": ("Times that a worker refused a damaged model.", ()),
}
_VERSIONED_COUNTERS = [name for name, (_, labels) in _COUNTERS.items() if "model_version" in labels]
_MAX_MODEL_VERSIONS = 8  # with series of their own; older versions are added up as "older"
_EVENT_ROUTES = ("/events", "/v1/", "/beacon/")
_SHOP_ROUTES = (*_EVENT_ROUTES, "/pages", "/recommend", "/similar", "/together", "/trending")


class TrafficStats(BaseModel):
    """Events and lists on this replica since it started."""

    replica: str = ""
    requests: int
    errors: int
    events: int
    lists: int
    fallbacks: int = Field(description="Trending lists served in place of another kind.")
    held_out: int = Field(default=0, description="Trending lists for users in the holdout.")
    mean_latency_ms: float | None


class Metrics:
    def __init__(self, directory: Path | None) -> None:
        self.counts: dict[Series, float] = defaultdict(int)
        self._file = directory and directory / f"{uuid4().hex}.json"
        self._replica = directory.name if directory else uuid4().hex[:8]
        self._saved = b""

    def record_request(self, method: str, route: str, status: int, seconds: float) -> None:
        code = str(status)
        self.counts[
            "requests", method, route, code, _BUCKET_LABELS[bisect_left(_LATENCY_BOUNDS, seconds)]
        ] += 1
        self.counts["seconds", method, route, code] += seconds
        if status >= 500 and route.startswith(_EVENT_ROUTES):
            self.counts["refused_event_requests",] += 1

    def count_refused_event_requests(self) -> float:
        """Return the total over all workers of this replica."""
        return self.sum_counts().get(("refused_event_requests",), 0)

    def merge_old_model_versions(self) -> None:
        """Bound the number of series. Versions sort by their creation time."""
        versioned_series = [series for series in self.counts if series[0] in _VERSIONED_COUNTERS]
        versions = sorted({series[1] for series in versioned_series} - {"", "older"})
        old_versions = set(versions[:-_MAX_MODEL_VERSIONS])
        for name, version, *labels in versioned_series:
            if version in old_versions:
                self.counts[name, "older", *labels] += self.counts.pop((name, version, *labels))

    def save_counts(self) -> None:
        if self._file and (content := orjson.dumps(list(self.counts.items()))) != self._saved:
            temporary_file = self._file.with_suffix(".temporary_file")
            temporary_file.write_bytes(content)
            temporary_file.replace(self._file)
            self._saved = content

    def sum_counts(self) -> dict[Series, float]:
        if not self._file:
            return self.counts
        self.save_counts()
        totals: dict[Series, float] = defaultdict(int)
        for file in self._file.parent.glob("*.json"):
            for series, count in orjson.loads(file.read_bytes()):
                totals[tuple(series)] += count
        return totals

    def summarize_traffic(self) -> TrafficStats:
        sums: dict[str, float] = defaultdict(int)
        for (name, *labels), count in self.sum_counts().items():
            if name in ("requests", "seconds") and not labels[1].startswith(_SHOP_ROUTES):
                continue
            sums[name] += count
            sums["errors"] += count * (name == "requests" and labels[2] >= "500")
            sums["held_out"] += count * (name == "recommendations" and labels[1] == "holdout")
        return TrafficStats(
            replica=self._replica,
            requests=int(sums["requests"]),
            errors=int(sums["errors"]),
            events=int(sums["events"]),
            lists=int(sums["recommendations"]),
            fallbacks=int(sums["fallback_recommendations"]),
            held_out=int(sums["held_out"]),
            mean_latency_ms=1000 * sums["seconds"] / sums["requests"] if sums["requests"] else None,
        )


@dataclass
class MetricsCollector:
    totals: dict[Series, float]
    is_degraded: bool
    problems: Mapping[str, bool]  # whether each health problem is present
    memory_used_ratio: float | None
    model: Manifest | None

    def render_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_requests()
        for name, (help_text, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"nextitem_{name}", help_text, labels=labels)
            counts_by_labels = {
                series[1:]: n for series, n in self.totals.items() if series[0] == name
            }
            for values, count in (
                counts_by_labels if counts_by_labels or labels else {(): 0}
            ).items():
                counter.add_metric(values, count)
            yield counter
        yield GaugeMetricFamily("nextitem_degraded", "1 while not fully healthy.", self.is_degraded)
        problem = GaugeMetricFamily("nextitem_health_problem", "1 while present.", labels=["code"])
        for code, is_present in self.problems.items():
            problem.add_metric([code], is_present)
        yield problem
        if self.memory_used_ratio is not None:
            yield GaugeMetricFamily(
                "nextitem_redis_memory_used_ratio",
                "The share of maxmemory that the fullest Redis primary uses.",
                self.memory_used_ratio,
            )
        age = GaugeMetricFamily(
            "nextitem_model_age_seconds", "Age of the served model.", labels=["model_version"]
        )
        if self.model:
            age.add_metric([self.model.version], time.time() - self.model.created.timestamp())
        yield age

    def _collect_requests(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("nextitem_requests", "Requests.", labels=_REQUEST_LABELS)
        latency = HistogramMetricFamily(
            "nextitem_request_duration_seconds", "Time to answer.", labels=_REQUEST_LABELS
        )
        for (name, *labels), seconds in sorted(self.totals.items()):
            if name == "seconds":
                counts = [
                    self.totals.get(("requests", *labels, bound), 0) for bound in _BUCKET_LABELS
                ]
                requests.add_metric(labels, sum(counts))
                latency.add_metric(
                    labels, list(zip(_BUCKET_LABELS, accumulate(counts), strict=True)), seconds
                )
        yield requests
        yield latency
