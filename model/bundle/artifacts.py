"""What training produces for the recommender, and its files in a bundle.

Each array is one `.npy` file, so loading does no work per item, and workers share the pages.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextitem.model.aggregation.decayed_counts import DecayedCounts
from nextitem.model.arrays import Floats
from nextitem.model.bert4rec.embeddings import ItemEmbeddings
from nextitem.model.bert4rec.encoder import Encoder, OnnxEncoder
from nextitem.model.bundle import migrations
from nextitem.model.bundle.bundle import Bundle
from nextitem.model.bundle.manifest import BUNDLE_FORMAT
from nextitem.model.item_index.packed import PackedStrings
from nextitem.model.ranking.scorer import RecommendationTask, Scorer
from nextitem.model.signals.co_purchase import CO_PURCHASE_DTYPE, ORDER_STATISTICS_DTYPE
from nextitem.model.signals.covisitation import NEIGHBOR_DTYPE, NeighborTable
from nextitem.model.signals.embedding import build_model_indexes
from nextitem.times import UNTIMED

EMBEDDINGS_FILE = "embeddings.npy"  # also the ONNX graph's external data
CATALOGUE_FILE = "catalogue.index"
_SCORERS_FILE = "scorers.json"
_ITEM_IDS_FILE = "item_ids.json"
_INDEX_PREFIX = "index_"

_MIN_MAPPED_BYTES = 2**20
_MIN_PACKED_ITEM_IDS = 50_000  # fewer are parsed into a list, which is quicker to index
_DERIVED_PROPERTIES = "item_keys", "mean_embedding"  # of ItemEmbeddings

NamedArrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class ItemCounts:
    """Each array has one row per item of the embeddings, or no rows."""

    covisitation: NeighborTable = field(default_factory=lambda: np.empty((0, 0), NEIGHBOR_DTYPE))
    co_purchase: NeighborTable = field(default_factory=lambda: np.empty((0, 0), CO_PURCHASE_DTYPE))
    order_statistics: NeighborTable = field(
        default_factory=lambda: np.empty(0, ORDER_STATISTICS_DTYPE)
    )
    repeat_rates: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    purchase_counts: Floats = field(default_factory=lambda: np.empty(0, np.float32))  # of users


@dataclass(frozen=True, kw_only=True)
class ModelArtifacts:
    """The defaults are those of a recommender with no trained model."""

    embeddings: ItemEmbeddings | None = None
    indexes: NamedArrays = field(default_factory=dict)  # `build_model_indexes`, if it is stored
    encoder: Encoder | None = None
    max_sequence_length: int = 1  # of the encoder, [MASK] included
    counts: ItemCounts = field(default_factory=ItemCounts)
    scorers: Mapping[RecommendationTask, Scorer] = field(default_factory=dict)
    include_seen: bool = False
    timed: bool = True  # if false, live popularity does not affect retrieval
    counted_until: int = UNTIMED  # the timestamp of the newest event in `counts`
    # The state at training, for use without Redis. The service has live ones instead.
    decayed_counts: DecayedCounts | None = None  # by row of the embeddings
    catalogue_path: Path | None = None  # for `ItemIndex.open`

    @classmethod
    def load(cls, bundle: Bundle) -> ModelArtifacts:
        """Raises ValueError if a scorer has an unknown feature."""
        directory, manifest = bundle.directory, bundle.manifest
        if manifest.format == BUNDLE_FORMAT:
            arrays = _load_arrays(directory)
            scorers = json.loads((directory / _SCORERS_FILE).read_bytes())
        else:
            arrays = migrations.convert_arrays(directory, manifest.format)
            scorers = migrations.convert_scorers(directory, manifest.format)
        embeddings, catalogue_path = load_embeddings(directory, arrays), directory / CATALOGUE_FILE
        count_names = arrays.keys() & {count_field.name for count_field in fields(ItemCounts)}
        return cls(
            embeddings=embeddings,
            indexes={
                name.removeprefix(_INDEX_PREFIX): array
                for name, array in arrays.items()
                if name.startswith(_INDEX_PREFIX)
            },
            encoder=OnnxEncoder(directory, embeddings),
            max_sequence_length=manifest.shape.window,
            counts=ItemCounts(**{name: arrays[name] for name in count_names}),
            scorers={task: Scorer.from_json(stored) for task, stored in scorers.items()},
            include_seen=manifest.include_seen,
            timed=manifest.timed,
            counted_until=manifest.trained_until,
            decayed_counts=arrays.get("decayed_counts"),
            catalogue_path=catalogue_path if catalogue_path.exists() else None,
        )


def load_embeddings(directory: Path, arrays: NamedArrays | None = None) -> ItemEmbeddings:
    """`arrays` default to those in `directory`."""
    arrays = arrays or _load_arrays(directory)
    item_ids: Sequence[str]
    if "item_ids.offsets" in arrays:
        item_ids = PackedStrings.from_arrays(arrays, "item_ids")
    else:
        item_ids = json.loads((directory / _ITEM_IDS_FILE).read_bytes())
    embeddings = ItemEmbeddings(
        item_ids,
        arrays["embeddings"],
        arrays["bias"],
        arrays["popularity"],
        arrays["user_counts"],
        arrays.get("vocabulary"),
    )
    # Fill the cached properties, which take time proportional to the item count.
    vars(embeddings).update({name: arrays[name] for name in _DERIVED_PROPERTIES if name in arrays})
    return embeddings


def save_embeddings(directory: Path, embeddings: ItemEmbeddings) -> None:
    """Also saves what ranking derives from `embeddings`."""
    (directory / _ITEM_IDS_FILE).write_text(json.dumps(list(embeddings.item_ids)))
    names = "bias", "popularity", "user_counts", "vocabulary", *_DERIVED_PROPERTIES
    arrays = {"embeddings": embeddings.vectors} | {
        name: getattr(embeddings, name) for name in names
    }
    arrays |= {
        _INDEX_PREFIX + name: array for name, array in build_model_indexes(embeddings).items()
    }
    if len(embeddings.item_ids) >= _MIN_PACKED_ITEM_IDS:
        arrays |= PackedStrings.from_strings(embeddings.item_ids).to_arrays("item_ids")
    _save_arrays(directory, arrays)


def save_counts(directory: Path, counts: ItemCounts, decayed_counts: DecayedCounts) -> None:
    _save_arrays(directory, vars(counts) | {"decayed_counts": decayed_counts})


def save_scorers(directory: Path, scorers: Mapping[RecommendationTask, Scorer]) -> None:
    stored = {task: scorer.to_json() for task, scorer in scorers.items()}
    (directory / _SCORERS_FILE).write_text(json.dumps(stored))


def _save_arrays(directory: Path, arrays: Mapping[str, NDArray[Any] | None]) -> None:
    for name, array in arrays.items():
        if array is not None:
            np.save(directory / f"{name}.npy", np.ascontiguousarray(array))


def _load_arrays(directory: Path) -> dict[str, NDArray[Any]]:
    """Large arrays are mapped copy-on-write: Numba would compile again for read-only ones."""
    return {
        path.stem: np.asarray(
            np.load(path, "c" if path.stat().st_size > _MIN_MAPPED_BYTES else None)
        )
        for path in directory.glob("*.npy")
    }
