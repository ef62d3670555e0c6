"""RecTools' BERT4Rec on ML-1M: NDCG@10 against the CPU time spent training, on one thread.

    make peers
    .peers/rectools/bin/python benchmarks/peers/rectools_curve.py DATA

Each user's last two items stay out of training. The last is the target, ranked among the whole
catalogue with seen items left out, and the one before it is part of the input.
"""

import argparse
import json
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import LambdaCallback
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import BERT4RecModel

# The best of three settings tried. RecTools' defaults learn far more slowly on a CPU.
SETTINGS = {
    "n_factors": 64,
    "n_blocks": 2,
    "n_heads": 2,
    "session_max_len": 50,
    "mask_prob": 0.2,
    "lr": 3e-3,
    "dropout_rate": 0.1,
    "loss": "sampled_softmax",
    "n_negatives": 128,
}
CHECKPOINTS = (1 / 30, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)  # shares of the budget


def read_events(data_directory: Path) -> pd.DataFrame:
    events = pd.read_csv(
        data_directory / "ml-1m/ml-1m.txt", sep=" ", names=[Columns.User, Columns.Item]
    )
    events[Columns.Datetime] = pd.to_datetime(events.index, unit="s")
    events[Columns.Weight] = 1.0
    return events


def create_trainer(**options: object) -> Trainer:
    return Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def evaluate_model(
    model: BERT4RecModel, histories: Dataset, targets: pd.DataFrame
) -> dict[str, float]:
    recommendations = model.recommend(targets[Columns.User], histories, k=10, filter_viewed=True)
    ranks = recommendations.merge(targets, on=[Columns.User, Columns.Item])[Columns.Rank]
    return {
        "hr@10": len(ranks) / len(targets),
        "ndcg@10": float((1 / np.log2(ranks + 1)).sum() / len(targets)),
    }


def measure_curve(events: pd.DataFrame, seconds: float) -> list[dict[str, float]]:
    from_end = events.groupby(Columns.User).cumcount(ascending=False)
    training = Dataset.construct(events[from_end >= 2])
    histories = Dataset.construct(events[from_end >= 1])
    points: list[dict[str, float]] = []

    def evaluate_at_checkpoint(trainer, module, *_) -> None:
        nonlocal start
        elapsed_seconds = time.process_time() - start
        if elapsed_seconds < seconds * CHECKPOINTS[len(points)]:
            return
        model.is_fitted = True
        scores = evaluate_model(model, histories, events[from_end == 0])
        points.append(
            {"seconds": round(elapsed_seconds, 1), "steps": trainer.global_step, **scores}
        )
        print(points[-1], flush=True)
        module.train()
        trainer.should_stop = len(points) == len(CHECKPOINTS)
        start = time.process_time() - elapsed_seconds  # scoring is not counted

    callback = LambdaCallback(on_train_batch_end=evaluate_at_checkpoint)
    model = BERT4RecModel(
        **SETTINGS,
        get_trainer_func=lambda: create_trainer(max_epochs=-1, callbacks=[callback]),
        recommend_torch_device="cpu",
    )
    start = time.process_time()
    model.fit(training)
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory that holds ml-1m/ml-1m.txt")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "results/rectools.json"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    seed_everything(options.seed)
    result = {
        "versions": {name: version(name) for name in ("rectools", "torch")},
        "settings": SETTINGS,
        "seed": options.seed,
        "curve": measure_curve(read_events(options.data), options.seconds),
    }
    options.output.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
