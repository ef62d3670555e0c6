import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher

from nextitem.model.aggregation.decayed_counts import compute_decayed_counts
from nextitem.model.bundle.bundle import Bundle
from nextitem.model.data.histories import History, hash_item_ids
from nextitem.model.data.items import Item
from nextitem.model.item_index.filters import Filter
from nextitem.model.ranking.query import Boost, Pin, Query
from nextitem.model.ranking.warm_up import warm_up
from nextitem.model.recommender import Recommender


def list_loaded_kernels():
    return {
        (name, signature)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("nextitem.model")
        for name, kernel in vars(module).items()
        if isinstance(kernel, Dispatcher)
        for signature in map(str, kernel.signatures)
    }


def find_kernels_loaded_after_warm_up(bundle_directory):
    recommender = Recommender(bundle_directory and Bundle.open(bundle_directory))
    warm_up(recommender)
    warmed_kernels = list_loaded_kernels()
    ids = [f"i{n}" for n in range(14)]
    recommender.update_catalogue(
        Item(i, f"item {i}", [i[-1]], attributes={"n": len(i)}) for i in ids
    )
    recommender.update_popularity(
        ids, compute_decayed_counts(np.arange(28) // 2, np.arange(28), 14)
    )
    tasks = [{}, {"together": ids[3:5]}, {"together": ids[-1:]}, {"similar_to": "i12"}]
    tasks += [{"trending": True}, {"seen": "only"}, {"candidates": ids, "personalization": 0.5}]
    rules = [{}, {"k": 1}, {"distinct": "category", "k": 20}, {"diversity": 0.5}, {"explore": 0.5}]
    rules += [{"explain": True}, {"served": hash_item_ids(["i5"]), "distinct": "category"}]
    rules += [{"pins": (Pin("i7", 1),), "boosts": (Boost((Filter("category", "=", ("1",)),), 2),)}]
    rules += [{"weight_by": "n"}]
    history = History.from_item_ids(ids[:2])
    queries = [Query(history, **task, **rule) for task in tasks for rule in rules]
    for batch in [queries, *([query] for query in queries)]:
        recommender.rank(batch)
        recommender.rank_pages([batch])
    return len(warmed_kernels), list_loaded_kernels() - warmed_kernels


@pytest.mark.parametrize("bundle_name", [None, "format-1", "format-2"])
def test_warm_up_loads_every_kernel_that_a_request_needs(bundle_name):
    directory = bundle_name and Path(__file__).parents[1] / bundle_name
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        kernel_count, late_kernels = process.submit(
            find_kernels_loaded_after_warm_up, directory
        ).result()
    assert kernel_count > 20
    assert late_kernels == set()
