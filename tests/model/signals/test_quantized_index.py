import numpy as np
import pytest

from nextitem.model.signals.quantized_index import QuantizedFlatIndex


@pytest.mark.parametrize(("item_count", "hidden_size"), [(1, 1), (128, 64), (129, 30), (700, 8)])
@pytest.mark.parametrize("query_count", [1, 2, 5])
def test_compute_scores_is_within_the_quantization_error(item_count, hidden_size, query_count):
    rng = np.random.default_rng(item_count)
    lengths = rng.choice([0, 1e-3, 1, 50], (item_count, 1))
    vectors = (rng.normal(size=(item_count, hidden_size)) * lengths).astype(np.float32)
    queries = rng.normal(size=(query_count, hidden_size)).astype(np.float32)
    max_errors = np.outer(abs(queries).sum(axis=1), abs(vectors).max(axis=1)) / 250
    scores = QuantizedFlatIndex.from_vectors(vectors).compute_scores(queries)
    assert (abs(scores - queries @ vectors.T) <= max_errors).all()
