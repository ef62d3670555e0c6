"""How well items with no events are ranked among themselves, from the catalogue alone.

    python -m benchmarks.new_items DATA beauty-timed

A tenth of the items lose all their events. The cases are the users whose last item was one of them.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.accuracy import record_result
from benchmarks.public_data import DATASETS, load_dataset
from nextitem.model.bundle.registry import LocalRegistry
from nextitem.model.data.histories import History
from nextitem.model.data.roles import EventRole
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender
from nextitem.times import UNTIMED
from nextitem.training.evaluation.metrics import compute_list_ndcg
from nextitem.training.pipeline import TrainingOptions, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("name", choices=DATASETS)
    arguments = parser.parse_args()
    log, catalogue = load_dataset(arguments.data, arguments.name)
    is_hidden = np.random.default_rng(0).random(len(log.item_ids)) < 0.1
    new_ids = [log.item_ids[item] for item in np.flatnonzero(is_hidden)]
    roles = np.where(is_hidden[log.items], np.uint8(EventRole.PASSIVE), log.roles)
    log = replace(log, times=np.full(len(roles), UNTIMED), roles=roles)
    last_events = [last for last in (log.offsets[1:] - 1).tolist() if is_hidden[log.items[last]]]
    histories: list[History] = [log.get_history(last) for last in last_events]

    with tempfile.TemporaryDirectory() as home:
        registry, trained_ids = LocalRegistry(Path(home)), set(log.item_ids) - set(new_ids)
        trained_items = [item for item in catalogue if item.item_id in trained_ids]
        version = train(
            log.select_positive(), registry, TrainingOptions(), catalogue=trained_items
        ).version
        result = {"cases": len(last_events), "items": len(new_ids)}
        for name, live in ("served", True), ("plain", False):
            recommender = Recommender(registry.open(version), live)
            recommender.update_catalogue(catalogue)
            rankings = recommender.rank(
                [Query(history, candidates=new_ids) for history in histories]
            )
            targets = ([log.item_ids[log.items[last]]] for last in last_events)
            ndcg = map(
                compute_list_ndcg, (ranking.item_ids for ranking in rankings), targets, strict=True
            )
            result[name] = round(statistics.fmean(ndcg), 5)
    record_result("new_items", arguments.name, result)
    print(result)


if __name__ == "__main__":
    main()
