"""The data and servers that the speed benchmarks share, each created on first use."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import httpx
import numpy as np
import redis

from benchmarks.processes import (
    NEXTITEM,
    ROOT,
    BenchmarkServer,
    build_environment,
    run_measured,
    start_durable_redis,
    start_server,
)
from benchmarks.speed.load import LoadResult, run_wrk
from benchmarks.speed.ml1m import ItemSequences, import_and_train, import_sequences, read_ml1m
from nextitem.model.bundle.registry import LocalRegistry

PEERS = ROOT / "benchmarks/peers"
CATEGORIES = ["c1", "c2"]  # requested by filtered paths: a fifth of the catalogue
_SYLLABLES = [consonant + vowel for consonant in "klmrt" for vowel in "aiou"]

Workload = tuple[BenchmarkServer, Sequence[str], dict]  # and options for `run_wrk`


def generate_catalogue(item_ids: Sequence[str]) -> list[dict]:
    """Generate items in ten categories and in families of four, one in 21 of them unavailable.

    Titles have three to seven words, of which a few are common and most are rare.
    """
    generator, item_count = np.random.default_rng(0), len(item_ids)
    words = ["".join(syllables) for syllables in product(_SYLLABLES, repeat=3)]
    word_indices = (len(words) ** generator.random((item_count, 7))).astype(int).tolist()
    lengths = generator.integers(3, 8, item_count).tolist()
    prices = generator.lognormal(2.5, 0.8, item_count).round(2).tolist()
    return [
        {
            "item_id": item,
            "title": " ".join([words[word] for word in word_indices[index][: lengths[index]]]),
            "categories": [f"c{index % 10}"],
            "available": index % 21 != 0,
            "attributes": {
                "price": prices[index],
                "brand": f"b{index % 37}",
                "family": f"f{index // 4}",
                "image": f"https://shop.example/images/{item}.jpg",
            },
        }
        for index, item in enumerate(item_ids)
    ]


def build_filtered_paths(users: Iterable[str], item_ids: Sequence[str]) -> list[str]:
    parameters = [f"category={name}" for name in CATEGORIES] + [
        f"exclude={i}" for i in item_ids[1:6]
    ]
    return [f"/recommend/{user}?{'&'.join(parameters)}" for user in users]


def send_json(method: str, url: str, body: object) -> None:
    httpx.request(method, url, json=body, timeout=60, trust_env=False).raise_for_status()


@dataclass
class BenchmarkContext:
    data_directory: Path
    home: Path
    scratch_directory: Path
    seconds: int
    stack: ExitStack
    steps: int | None = None  # of training; None is the default

    def run_load(self, server: BenchmarkServer, requests: Sequence[str], **options) -> LoadResult:
        run_wrk(server.url, requests, 1, **options)  # warm-up
        time.sleep(0.2)  # until the warm-up's pending requests have finished
        return run_wrk(server.url, requests, self.seconds, **options)

    def run_interleaved(self, *workloads: Workload) -> list[LoadResult]:
        """Return each workload's median over alternating 1 s runs, which cancels speed drift."""
        rounds = []
        for _ in range(1 + self.seconds):
            rounds.append([])
            for server, requests, options in workloads:
                rounds[-1].append(run_wrk(server.url, requests, 1, **options))
                time.sleep(0.2)
        return [LoadResult(*medians) for medians in np.median(rounds[1:], axis=0).tolist()]

    def get_training_options(self, *default_options: str) -> Sequence[str]:
        """Options for `nextitem train`."""
        return ("--steps", str(self.steps)) if self.steps else default_options

    def _import_catalogue(self, env: dict[str, str]) -> None:
        file = self.scratch_directory / "catalogue.jsonl"
        file.write_text(
            "".join(f"{json.dumps(entry)}\n" for entry in generate_catalogue(self.item_ids))
        )
        run_measured(*NEXTITEM, "import", "--items", file, env=env)

    @cached_property
    def sequences(self) -> ItemSequences:
        return read_ml1m(self.data_directory)[0]

    @cached_property
    def item_ids(self) -> list[str]:
        return sorted({item for sequence in self.sequences.values() for item in sequence}, key=int)

    @cached_property
    def default_paths(self) -> list[str]:
        return [f"/recommend/{user}" for user in self.sequences]

    @cached_property
    def registry(self) -> LocalRegistry:
        if LocalRegistry(self.home).get_current_version() is None:
            self._import_catalogue(build_environment(self.home))
            import_and_train(self.sequences, self.home, *self.get_training_options())
        return LocalRegistry(self.home)

    @cached_property
    def network_config_json(self) -> str:
        return json.dumps(
            asdict(self.registry.open(self.registry.get_current_version()).manifest.shape)
        )

    @cached_property
    def redis_url(self) -> str:
        return self.stack.enter_context(start_durable_redis(self.scratch_directory))

    @cached_property
    def env(self) -> dict[str, str]:
        """The trained model, with ML-1M in a Redis that the benchmarks may write to."""
        env = build_environment(self.registry.directory.parent, self.redis_url)
        run_measured(*NEXTITEM, "models", "activate", self.home, env=env)
        import_sequences(self.sequences, env)
        self._import_catalogue(env)
        return env

    @cached_property
    def service(self) -> BenchmarkServer:
        return self.stack.enter_context(start_server(*NEXTITEM, "serve", env=self.env))

    @cached_property
    def plain_server(self) -> BenchmarkServer:
        with redis.Redis.from_url(self.redis_url) as client, client.pipeline() as pipeline:
            for user, sequence in self.sequences.items():
                pipeline.rpush(f"plain:{user}", *sequence)
            pipeline.execute()
        return self.stack.enter_context(self.start_peer(sys.executable, PEERS / "plain_build.py"))

    def start_peer(self, *command: object) -> AbstractContextManager[BenchmarkServer]:
        """Start a scorer behind the plain route. It reads the lists that `plain_server` stores."""
        return start_server(*command, "--redis", self.redis_url, "--items", self.item_ids[-1])

    @property
    def empty_route(self) -> Workload:
        return self.plain_server, ["/readyz"], {}
