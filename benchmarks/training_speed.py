"""Accuracy against training time on ML-1M, beside RecTools (peers/rectools_curve.py).

python -m benchmarks.training_speed DATA

nextitem's time is the CPU time of the whole `evaluate` command on one core: start-up, reading,
training, export, and scoring the baselines too. RecTools' is its training alone.
"""

import argparse
import json
import resource
import subprocess
from pathlib import Path

from matplotlib import pyplot

from benchmarks.accuracy import RESULTS_DIRECTORY, record_result
from benchmarks.processes import MEASURED_CORE, NEXTITEM, ROOT

FILE_OPTIONS = "--separator", "space", "--user-column", "1", "--item-column", "2"


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_run(data: Path, steps: int) -> None:
    command = ["taskset", "-c", MEASURED_CORE, *NEXTITEM, "evaluate", str(data / "ml-1m/ml-1m.txt")]
    command += [*FILE_OPTIONS, "--split", "last", "--json", "--steps", str(steps)]
    start_seconds = _get_child_cpu_seconds()
    scores = json.loads(subprocess.check_output(command))["scores"]["plain"]
    point = {
        "seconds": round(_get_child_cpu_seconds() - start_seconds, 1),
        "ndcg@10": scores["ndcg@10"],
    }
    record_result("training-speed", f"{steps} steps", point)


def draw_plot() -> None:
    def read_results(name: str) -> dict:
        return json.loads((RESULTS_DIRECTORY / f"{name}.json").read_text())

    nextitem_points = [
        (p["seconds"], p["ndcg@10"]) for p in read_results("training-speed").values()
    ]
    nextitem_points += [
        (run["cpu_seconds"], run["scores"]["plain"]["ndcg@10"])
        for name, run in read_results("accuracy-ml-1m").items()
        if name.startswith("seed 0")
    ]
    rectools_points = [(p["seconds"], p["ndcg@10"]) for p in read_results("rectools")["curve"]]
    figure, axes = pyplot.subplots(figsize=(7.5, 3.8), layout="constrained")
    axes.plot(
        *zip(*sorted(nextitem_points), strict=True),
        "o-",
        label="nextitem, network alone",
        color="#0b6e5f",
    )
    axes.plot(
        *zip(*rectools_points, strict=True), "s-", label="RecTools BERT4Rec, tuned", color="#b4540a"
    )
    axes.axhline(0.1638, color="grey", linestyle=":", label="Best published BERT4Rec")
    axes.set(xscale="log", xlabel="Seconds on one CPU core", ylabel="NDCG@10", ylim=(0, 0.22))
    axes.set_title("MovieLens-1M, each user's last film, whole catalogue")
    axes.set_xticks([30, 100, 300, 1000], ["30", "100", "300", "1,000"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(ROOT / "docs/accuracy.png", dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", nargs="*", type=int, default=[120, 200, 500, 1200, 3000])
    arguments = parser.parse_args()
    for steps in arguments.steps:
        measure_run(arguments.data, steps)
    draw_plot()


if __name__ == "__main__":
    main()
