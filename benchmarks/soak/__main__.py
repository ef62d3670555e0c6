"""`make soak`. It fails on a lost event, a wrong response or revenue, or a failed recovery.

Linux only. Everything runs on loopback, in a temporary directory that is kept after a failure.
"""

import argparse
import json
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from benchmarks.soak.deployment import Deployment
from benchmarks.soak.faults import FAULTS
from benchmarks.soak.load_generator import SOLD_OUT, LoadGenerator


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=20, help="requests a second")
    parser.add_argument("--interval", type=float, default=12, help="seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the report here")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the servers are stopped too
    directory = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Starting in {directory}.", flush=True)
    deployment = Deployment(directory)
    load = LoadGenerator(deployment.services, options.rate, options.seed)
    with deployment.start():
        sold_out = [{"item_id": item, "available": False} for item in SOLD_OUT]
        deployment.services[0].request_json("PUT", "/items", json=sold_out)
        time.sleep(2)  # until the other service has polled the change
        with load.run():
            periods = _run_faults(deployment, load, options)
        audits = [load.audit_service(service) for service in deployment.services]

    logs = [process.log for process in (*deployment.services, deployment.trainer)]
    errors = load.errors + [f"{log} has a traceback." for log in logs if _has_traceback(log)]
    summary = {
        **{name: getattr(options, name) for name in ("seconds", "rate", "seed")},
        "faults": len(periods),
        "models_served": len(load.versions),
        "results": Counter(f"{result.request_type}: {result.outcome}" for result in load.results),
        "audits": audits,
        "errors": errors[:20],
    }
    print(json.dumps(summary, indent=1))
    if options.json:
        options.json.write_text(json.dumps(summary | {"periods": periods}, indent=1) + "\n")
    if errors or not all(map(_is_audit_clean, audits)):
        print(f"FAILED. The logs are in {directory}.")
        return 1
    shutil.rmtree(directory)
    return 0


def _run_faults(
    deployment: Deployment, load: LoadGenerator, options: argparse.Namespace
) -> list[dict[str, Any]]:
    """Inject every fault in a shuffled order, repeatedly, and print a line for each."""
    random, start, periods = Random(options.seed), time.monotonic(), []
    print("second  requests  503  no reply   degraded  p50 ms  p99 ms  MB: services trainer Redis")
    while True:
        for fault in random.sample(FAULTS, len(FAULTS)):
            fault_time = time.monotonic()
            if fault_time - start > options.seconds:
                return periods
            fault(deployment, random)
            deployment.wait_until_healthy()
            time.sleep(options.interval)
            period = {
                "second": round(fault_time - start),
                "fault": fault.__name__.replace("_", " "),
            }
            periods.append(period | _summarize_period(deployment, load, fault_time))
            print(
                "{second:6}  {requests:8}  {refused:3}  {unanswered:9}  {degraded:8}  {p50_ms:6}  "
                "{p99_ms:6}  {services_mb!s:>12} {trainer_mb:7} {redis_mb:5}  {fault}".format_map(
                    periods[-1]
                ),
                flush=True,
            )


def _summarize_period(deployment: Deployment, load: LoadGenerator, since: float) -> dict[str, Any]:
    results = [result for result in load.results if result.start_time >= since]
    outcomes = Counter(result.outcome for result in results)
    p50, p99 = np.percentile([1000 * result.seconds for result in results], [50, 99]).round()
    return {
        "requests": len(results),
        "refused": outcomes["503"],
        "unanswered": outcomes["no_response"],
        "degraded": outcomes["degraded"],
        "p50_ms": int(p50),
        "p99_ms": int(p99),
        "services_mb": [service.get_memory_megabytes() for service in deployment.services],
        "trainer_mb": deployment.trainer.get_memory_megabytes(),  # excludes a round's process
        "redis_mb": sum(node.get_memory_megabytes() for node in deployment.nodes),
    }


def _is_audit_clean(audit: dict[str, Any]) -> bool:
    has_wrong_events = audit["lost"] or audit["duplicated"] or audit["never_sent"]
    return not has_wrong_events and audit["revenue"] == audit["expected_revenue"]


def _has_traceback(log: Path) -> bool:
    return b"Traceback" in log.read_bytes()


if __name__ == "__main__":
    raise SystemExit(main())
