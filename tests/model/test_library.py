"""`nextitem.load_model`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cyclic_dataset import ITEMS, NOW

import nextitem
from nextitem.errors import UserError
from nextitem.model.bundle.registry import LocalRegistry
from nextitem.model.data.items import Item
from nextitem.times import HOUR
from nextitem.training.dataset import EventLog
from nextitem.training.pipeline import TrainingOptions, train


@pytest.fixture(scope="module")
def model(bundle):
    return nextitem.load_model(str(bundle.directory.parents[1]))


def get_item_ids(recommendations):
    return [recommendation.item_id for recommendation in recommendations]


def test_load_model_opens_a_data_directory_or_a_bundle(bundle, model):
    recommendations = model.recommend(ITEMS[3:7], k=3)
    assert recommendations[0].item_id == "i7"
    assert recommendations[0].score > recommendations[1].score > recommendations[2].score
    assert nextitem.load_model(bundle.directory).recommend(ITEMS[3:7], k=3) == recommendations
    assert (model.version, model.trained_until) == (bundle.version, None)
    assert "as at training" in repr(model)


@pytest.mark.parametrize("bundle_name", ["format-1", "format-2"])
def test_load_model_opens_released_formats(bundle_name):
    model = nextitem.load_model(Path(__file__).with_name(bundle_name))
    assert len(model.recommend(["i3", "i4"], k=5)) == 5


def test_load_model_rejects_a_directory_with_no_model(tmp_path):
    with pytest.raises(UserError, match="no current model"):
        nextitem.load_model(tmp_path)


def test_recommend_and_similar_apply_seen_exclude_and_candidates(model):
    assert {*get_item_ids(model.recommend(ITEMS[3:7], seen="only"))} == {*ITEMS[3:7]}
    assert "i7" not in get_item_ids(model.recommend(ITEMS[3:7], exclude={"i7"}))
    ranked = model.recommend(iter(ITEMS[3:7]), candidates=np.array(["unknown", "i30", "i7"]))
    assert get_item_ids(ranked) == ["i7", "i30", "unknown"]
    assert {*get_item_ids(model.similar("i9", 2))} <= {*ITEMS[5:14]} - {"i9"}
    similar = model.similar(
        "i9", candidates=ITEMS[7:12], exclude=["i7"], history=["i8"], seen="exclude"
    )
    assert {*get_item_ids(similar)} == {"i10", "i11"}


def test_recommend_many_equals_recommend_for_each_history(model):
    histories = [ITEMS[start : start + start % 4] for start in range(20)]
    actual = list(map(get_item_ids, model.recommend_many(histories, 3)))
    assert actual == [get_item_ids(model.recommend(history, 3)) for history in histories]
    assert model.recommend_many([]) == []


def test_a_k_beyond_the_catalogue_lists_every_item(model):
    assert len(model.recommend([], k=10**9)) == 40


@pytest.mark.parametrize(
    ("arguments", "error_type"),
    [
        ({"history": "i3"}, TypeError),
        ({"history": [3.0]}, TypeError),
        ({"history": [], "exclude": "i3"}, TypeError),
        ({"history": [], "k": 0}, ValueError),
        ({"history": [], "seen": True}, ValueError),
    ],
)
def test_recommend_rejects_invalid_arguments(model, arguments, error_type):
    with pytest.raises(error_type, match=list(arguments)[-1]):
        model.recommend(**arguments)


def test_similar_rejects_an_unknown_item(model):
    with pytest.raises(KeyError, match="'absent' was unknown"):
        model.similar("absent")


def test_a_model_knows_the_catalogue_and_the_popularity_at_training(tmp_path, main_list_only):
    """Item 20 has the fewest users, but they are the newest."""
    items = np.arange(1200, dtype=np.int32) % 20
    items[-120::4] = 20
    times = NOW + np.arange(1200) * HOUR
    log = EventLog(
        list(map(str, range(21))), np.arange(0, 1201, 4), items, times, np.zeros(1200, "u1")
    )
    catalogue = [Item(str(n), f"type{n % 10}", available=n != 3) for n in range(22)]
    train(
        log,
        LocalRegistry(tmp_path),
        TrainingOptions(steps=5, width=16, window=8),
        catalogue=catalogue,
    )
    model = nextitem.load_model(tmp_path)
    assert model.trained_until.timestamp() * 1e6 > NOW
    assert model.recommend([], k=1)[0][::2] == ("20", "type0")
    assert {*get_item_ids(model.recommend(np.array([1, 2]), k=30, seen="include"))} == {
        *map(str, range(22))
    } - {"3"}
    assert {*get_item_ids(model.similar(21, k=2))} == {"1", "11"}


def test_the_library_imports_neither_redis_nor_torch(bundle):
    script = f"""
import sys, nextitem
assert "numpy" not in sys.modules
nextitem.load_model({str(bundle.directory)!r}).recommend(["i3"])
assert not {{"torch", "redis", "fastapi", "scipy.sparse"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
