"""Recommendations over HTTP, on ML-1M unless a benchmark names another log."""

import csv
import gzip
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.processes import (
    ALL_CORES,
    NEXTITEM,
    ROOT,
    build_environment,
    run_measured,
    start_durable_redis,
    start_server,
)
from benchmarks.speed.context import (
    CATEGORIES,
    PEERS,
    BenchmarkContext,
    Workload,
    build_filtered_paths,
    send_json,
)
from benchmarks.speed.load import format_post
from benchmarks.speed.results import ResultRow, ResultRows
from nextitem.model.bundle.registry import LocalRegistry

REPLAY_COMMAND = (ROOT / ".peers/replay/bin/python", PEERS / "replay_build.py")
LIVE_EVENT_COUNT = 10_000
LISTS_PER_EVENT = 10


def measure_throughput(context: BenchmarkContext) -> ResultRows:
    plain = context.plain_server
    with (
        context.start_peer(
            *REPLAY_COMMAND, "--shape", context.network_config_json
        ) as replay_matched,
        context.start_peer(*REPLAY_COMMAND, "--shape", {}) as replay_default,
    ):
        servers = context.service, plain, replay_matched, replay_default
        result, *references = context.run_interleaved(
            *((server, context.default_paths, {}) for server in servers)
        )
    names = "the plain build", "RePlay at our shape", "RePlay at its defaults"
    for name, load in zip(names, references, strict=True):
        yield ResultRow("`GET /recommend`", result.rate, "requests/s", name, load.rate)


def measure_latency(context: BenchmarkContext) -> ResultRows:
    workloads = (
        (server, context.default_paths, {"connections": 1})
        for server in (context.service, context.plain_server)
    )
    result, plain = (load.median_ms for load in context.run_interleaved(*workloads))
    yield ResultRow("Median, one connection", result, "ms", "the plain build", plain)
    peak_rate = context.run_load(context.service, context.default_paths).rate
    half_load = context.run_load(
        context.service, context.default_paths, connections=256, rate=peak_rate / 2
    )
    label = f"p99 at {half_load.rate / peak_rate:.0%} of peak load"
    yield ResultRow(label, half_load.p99_ms, "ms", "its median", half_load.median_ms)


def measure_request_variants(context: BenchmarkContext) -> ResultRows:
    generator, users = random.Random(0), list(context.sequences)
    heavy_users = [f"heavy-{index}" for index in range(20)]
    for user in heavy_users:
        events = [
            {"user_id": user, "item_id": item}
            for item in generator.choices(context.item_ids, k=5_000)
        ]
        send_json("POST", f"{context.service.url}/events", events)
    sessions = [
        format_post("/recommend", {"history": sequence[-20:]})
        for sequence in context.sequences.values()
    ]
    reranks = [
        {"user_id": user, "candidates": generator.sample(context.item_ids, 500)}
        for user in users[:999]
    ]
    requests_by_label = {
        "Categories and exclusions": build_filtered_paths(users, context.item_ids),
        "A session of 20 items": sessions,
        "Reranking 500, 10 returned": [format_post("/recommend", body) for body in reranks],
        "The same, all returned": [
            format_post("/recommend", body | {"k": 500}) for body in reranks
        ],
        "Similar items": [f"/similar/{item}" for item in context.item_ids],
        "A user with 5,000 events": [f"/recommend/{user}" for user in heavy_users],
        "`explain`": _append_option(context, "explain=true"),
    }
    return _compare_with_default(context, requests_by_label)


def measure_shelf_options(context: BenchmarkContext) -> ResultRows:
    shelf = {
        "filter": ["price<30", "brand!=b1|b2"],
        "distinct": "family",
        "pins": [{"item_id": context.item_ids[1], "position": 2}],
        "boosts": [{"filter": ["brand=b3"], "factor": 2}],
    }
    send_json("PUT", f"{context.service.url}/shelves/bench", shelf)
    baskets = {
        user: f"/together?item={sequence[-1]}&item={sequence[-2]}"
        for user, sequence in context.sequences.items()
    }
    requests_by_label = {
        "`/together`, two items": list(baskets.values()),
        "The same with a user": [f"{path}&user_id={user}" for user, path in baskets.items()],
        "`seen=only`": _append_option(context, "seen=only"),
        "A shelf with two filters, `distinct`, a pin and a boost": _append_option(
            context, "shelf=bench"
        ),
        "`diversity=0.5`": _append_option(context, "diversity=0.5"),
        "`explore=0.1`": _append_option(context, "explore=0.1"),
        "`fields=price,image`": _append_option(context, "fields=price,image"),
    }
    return _compare_with_default(context, requests_by_label)


def measure_pages(context: BenchmarkContext) -> ResultRows:
    def format_pages(build_lists: Callable[[str], list[dict[str, object]]]) -> list[str]:
        return [
            format_post("/pages", {"user_id": user, "lists": build_lists(sequence[-1])})
            for user, sequence in context.sequences.items()
        ]

    category_lists: list[dict[str, object]] = [{"category": name} for name in CATEGORIES[:2]]
    requests_by_label = {
        "A home page: personal, `seen=only`, a category and trending": format_pages(
            lambda _: [{"seen": "only"}, {}, category_lists[0], {"trending": True}]
        ),
        "A product page: together, similar, personal and trending": format_pages(
            lambda item: [{"together": [item]}, {"similar_to": item}, {}, {"trending": True}]
        ),
        "A page of four personal lists": format_pages(lambda _: [*category_lists, {}, {}]),
        "`weight_by=price`": _append_option(context, "weight_by=price"),
    }
    return _compare_with_default(context, requests_by_label)


def _append_option(context: BenchmarkContext, option: str) -> list[str]:
    return [f"{path}?{option}" for path in context.default_paths]


def _compare_with_default(
    context: BenchmarkContext, requests_by_label: dict[str, list[str]]
) -> ResultRows:
    loads = context.run_interleaved(
        *(
            (context.service, requests, {})
            for requests in (context.default_paths, *requests_by_label.values())
        )
    )
    default_cost, *costs = (1e6 / load.rate for load in loads)
    for label, cost in zip(requests_by_label, costs, strict=True):
        yield ResultRow(label, cost, "µs a request", "an ordinary request", default_cost)


def measure_timed_logs(context: BenchmarkContext) -> ResultRows:
    """Serve timed logs while their newest events arrive and update the live counts."""
    generator = random.Random(0)
    users = generator.choices(list(context.sequences), k=LIVE_EVENT_COUNT)
    live_events = zip(users, generator.choices(context.item_ids, k=LIVE_EVENT_COUNT), strict=True)
    reference = context.service, _interleave_requests(list(context.sequences), live_events), {}
    for name in "globo-news", "groceries":
        with _serve_log(context, name) as workload:
            cost, ml1m_cost = (
                1e6 / load.rate for load in context.run_interleaved(workload, reference)
            )
        label = f"`GET /recommend` on {name}, an event to every {LISTS_PER_EVENT} lists"
        yield ResultRow(label, cost, "µs a request", "ML-1M", ml1m_cost)


@contextmanager
def _serve_log(context: BenchmarkContext, name: str) -> Iterator[Workload]:
    """Import all but the log's newest events, with timestamps shifted to end now."""
    log_directory, file = context.data_directory / name, context.scratch_directory / f"{name}.csv"
    with gzip.open(log_directory / "events.csv.gz", "rt") as lines:
        rows = sorted(csv.DictReader(lines), key=lambda row: float(row["timestamp"]))
    past_events, live_events = rows[:-LIVE_EVENT_COUNT], rows[-LIVE_EVENT_COUNT:]
    time_shift = time.time() - float(past_events[-1]["timestamp"])
    with file.open("w") as lines:
        lines.write("user_id,item_id,timestamp\n")
        lines.writelines(
            f"{row['user_id']},{row['item_id']},{float(row['timestamp']) + time_shift:.0f}\n"
            for row in past_events
        )
    items = (
        ["--items", log_directory / "items.csv.gz"]
        if (log_directory / "items.csv.gz").exists()
        else []
    )
    home = context.home.with_name(f"{context.home.name}-{name}")
    with start_durable_redis(context.scratch_directory) as url:
        env = build_environment(home, url)
        run_measured(*NEXTITEM, "import", file, *items, cores=ALL_CORES, env=env)
        if LocalRegistry(home).get_current_version() is None:
            run_measured(
                *NEXTITEM,
                "train",
                *context.get_training_options("--minutes", "1"),
                cores=ALL_CORES,
                env=env,
            )
        else:
            run_measured(*NEXTITEM, "models", "activate", home, env=env)
        users = [row["user_id"] for row in past_events[-LIVE_EVENT_COUNT:]]
        events = ((row["user_id"], row["item_id"]) for row in live_events)
        with start_server(*NEXTITEM, "serve", env=env) as service:
            yield service, _interleave_requests(users, events), {}


def _interleave_requests(users: list[str], events: Iterable[tuple[str, str]]) -> list[str]:
    generator, requests = random.Random(0), []
    for user, item in events:
        requests.append(format_post("/events", {"user_id": user, "item_id": item}))
        requests += [
            f"/recommend/{reader_id}" for reader_id in generator.choices(users, k=LISTS_PER_EVENT)
        ]
    return requests


def measure_blocking(context: BenchmarkContext) -> ResultRows:
    long_requests = _append_option(context, "k=500&explain=true")
    for label, requests in (
        ("`/healthz`", ["/healthz"]),
        ("`GET /recommend`", context.default_paths),
    ):
        with ThreadPoolExecutor() as pool:
            long_load = pool.submit(context.run_load, context.service, long_requests, connections=1)
            short_load = context.run_load(context.service, requests, connections=4, rate=200)
        label = f"p99 of {label} beside 500 explained items"
        yield ResultRow(
            label, short_load.p99_ms, "ms", "the long call's median", long_load.result().median_ms
        )


def measure_workers(context: BenchmarkContext) -> ResultRows:
    with start_server(
        *NEXTITEM, "serve", "--workers", 2, cores=ALL_CORES, env=context.env
    ) as service:
        loads = (
            (server, context.default_paths, {"connections": 64})
            for server in (context.service, service)
        )
        single_rate, double_rate = (load.rate for load in context.run_interleaved(*loads))
    yield ResultRow(
        "`--workers 2`, sharing cores with Redis and wrk",
        double_rate,
        "requests/s",
        "one",
        single_rate,
    )


def measure_startup(context: BenchmarkContext) -> ResultRows:
    for store, env in (
        ("a Redis URL", context.env),
        ("its own Redis", build_environment(context.home)),
    ):
        times = []
        for _ in range(3):
            with start_server(*NEXTITEM, "serve", env=env) as service:
                times.append(service.seconds_to_ready)
        yield ResultRow(f"Ready, with {store}", statistics.median(times), "s")
    help_seconds = statistics.median(run_measured(*NEXTITEM, "--help").seconds for _ in range(3))
    yield ResultRow("`nextitem --help`", help_seconds, "s")
