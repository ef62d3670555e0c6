import json
from dataclasses import replace

import numpy as np
import pytest

from nextitem.model.bundle import artifacts
from nextitem.model.bundle.artifacts import ModelArtifacts
from nextitem.model.bundle.registry import LocalRegistry
from nextitem.model.data.histories import History, hash_item_ids
from nextitem.model.data.items import Item
from nextitem.model.item_index.index import ItemIndex
from nextitem.model.item_index.packed import PackedStrings
from nextitem.model.ranking.query import Query
from nextitem.model.recommender import Recommender
from nextitem.training.dataset import EventLog
from nextitem.training.pipeline import TrainingOptions, train

LOG = EventLog.from_sequences(
    [[f"é{(user + step) % 20}" for step in range(5)] for user in range(120)]
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """A small bundle that is stored as a large one would be."""
    registry = LocalRegistry(tmp_path_factory.mktemp("home"))
    catalogue = [Item(item_id, f"Mug {item_id}") for item_id in LOG.item_ids]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(artifacts, "_MIN_PACKED_ITEM_IDS", 1)
        return registry.open(
            train(LOG, registry, TrainingOptions(steps=2), catalogue=catalogue).version
        )


def test_load_maps_the_arrays_and_derives_nothing(bundle, monkeypatch):
    monkeypatch.setattr(artifacts, "_MIN_MAPPED_BYTES", 0)
    monkeypatch.setattr("nextitem.model.bert4rec.embeddings.hash_item_ids", None)
    loaded = ModelArtifacts.load(bundle)
    embeddings = loaded.embeddings
    assert isinstance(embeddings.item_ids, PackedStrings)
    assert list(embeddings.item_ids) == LOG.item_ids
    assert np.array_equal(embeddings.item_keys, hash_item_ids(LOG.item_ids))
    for array in (
        embeddings.vectors,
        embeddings.item_keys,
        loaded.counts.covisitation,
        loaded.indexes["search_codes"],
    ):
        assert isinstance(array.base, np.memmap)


def test_stored_indexes_rank_as_rebuilt_ones_do(bundle):
    loaded, queries = ModelArtifacts.load(bundle), [Query(History.from_item_ids(["é1", "é2"]))]
    assert Recommender(loaded).rank(queries) == Recommender(replace(loaded, indexes={})).rank(
        queries
    )


def test_a_bundle_has_the_catalogue_and_popularity_at_training(bundle):
    loaded = ModelArtifacts.load(bundle)
    assert ItemIndex.open(loaded.catalogue_path).get_title("é3") == "Mug é3"
    recommender = Recommender(None)
    recommender.update_popularity(LOG.item_ids, loaded.decayed_counts)
    assert len(recommender.rank([Query(k=30)])[0].item_ids) == 20


def test_load_rejects_an_unknown_feature(bundle, tmp_path):
    directory = bundle.directory.copy(tmp_path / "copy")
    scorers = json.loads((directory / "scorers.json").read_text())
    scorers["next"]["features"]["from_the_future"] = scorers["next"]["features"]["network"]
    (directory / "scorers.json").write_text(json.dumps(scorers))
    with pytest.raises(ValueError, match="from_the_future"):
        ModelArtifacts.load(replace(bundle, directory=directory))
