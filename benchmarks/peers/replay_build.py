"""RePlay's BERT4Rec, compiled with OpenVINO, behind the plain route. Its weights are random."""

import json
import warnings

import numpy as np
import torch
from plain_route import ScoreFunction, parser, run_server
from replay.data import FeatureHint, FeatureType
from replay.data.nn import TensorFeatureInfo, TensorSchema
from replay.models.nn.sequential import Bert4Rec
from replay.models.nn.sequential.compiled import Bert4RecCompiled


def create_scorer(item_count: int, config: dict[str, int]) -> ScoreFunction:
    """An empty `config` gives RePlay's defaults."""
    config_names = {
        "hidden_size": "width",
        "block_count": "layers",
        "head_count": "heads",
        "max_seq_len": "window",
    }
    feature = TensorFeatureInfo(
        "item_id",
        FeatureType.CATEGORICAL,
        is_seq=True,
        feature_hint=FeatureHint.ITEM_ID,
        cardinality=item_count + 1,
        embedding_dim=config.get("width", 256),
    )
    arguments = {
        parameter: config[name] for parameter, name in config_names.items() if name in config
    }
    model = Bert4Rec(TensorSchema(feature), **arguments).eval()
    compiled = Bert4RecCompiled.compile(model, mode="one_query", num_threads=1)
    window = model._model.max_len
    unmasked = np.arange(window)[None] < window - 1

    def score_items(history: list[int]) -> np.ndarray:
        # Padding here is quicker than leaving it to `predict`.
        recent = history[1 - window :]
        tokens = np.zeros((1, window), np.int64)
        tokens[0, -1 - len(recent) : -1] = recent
        batch = {
            "inputs": {"item_id": tokens},
            "pad_mask": (tokens > 0) | ~unmasked,
            "token_mask": unmasked,
        }
        return compiled.predict(batch).numpy()[0]

    return score_items


if __name__ == "__main__":
    parser.add_argument("--shape", type=json.loads, default={})
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    run_server(create_scorer(options.items, options.shape), options)
