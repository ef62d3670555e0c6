"""Ridge regression from an item's TF-IDF tokens to its embedding, for cold-start items."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import linalg

from nextitem.model.arrays import Floats
from nextitem.model.bert4rec.embeddings import ItemEmbeddings, ItemTokens, get_vocabulary_dtype
from nextitem.model.data.items import Item

_MAX_ITEMS = 50_000  # those with the most users
_MAX_TOKENS = 100_000  # the most frequent
_RIDGE_PENALTY = 1.0
_MAX_ITERATIONS = 20


def fit_vocabulary(
    embeddings: ItemEmbeddings, catalogue: Mapping[str, Item]
) -> NDArray[np.void] | None:
    """Return `ItemEmbeddings.vocabulary`, or None if no trained item has a token."""
    item_ids = embeddings.item_ids
    by_user_count = np.argsort(-embeddings.user_counts, kind="stable").tolist()
    rows = [row for row in by_user_count if item_ids[row] in catalogue][:_MAX_ITEMS]
    tokens = ItemTokens.from_items([catalogue[item_ids[row]] for row in rows])
    if not len(tokens.token_ids):
        return None
    token_ids, frequencies = np.unique(tokens.token_ids, return_counts=True)
    selected = np.sort(np.argsort(-frequencies, kind="stable")[:_MAX_TOKENS])
    vocabulary = np.zeros(len(selected), get_vocabulary_dtype(embeddings.vectors.shape[1]))
    vocabulary["token_id"] = token_ids[selected]
    vocabulary["idf"] = np.log1p(len(rows) / frequencies[selected])

    columns, weights = tokens.compute_tf_idf(vocabulary)
    features = sparse.csr_array((weights, columns, tokens.offsets), (len(rows), len(selected)))
    targets = np.column_stack([embeddings.vectors[rows], embeddings.bias[rows]])
    vocabulary["coefficients"] = _solve_ridge(features, targets - embeddings.mean_embedding)
    return vocabulary


def _solve_ridge(features: sparse.csr_array, targets: Floats) -> Floats:
    """[tokens, target columns], by conjugate gradients on all columns at once."""
    moments = features.T @ targets

    def apply_normal_matrix(coefficients: Floats) -> Floats:
        product: Floats = features.T @ (features @ coefficients.reshape(moments.shape))
        return product.ravel() + np.float32(_RIDGE_PENALTY) * coefficients

    shape = moments.size, moments.size
    system = linalg.LinearOperator(shape, apply_normal_matrix, dtype=np.float32)
    solution: Floats = linalg.cg(system, moments.ravel(), rtol=1e-3, maxiter=_MAX_ITERATIONS)[0]
    return solution.reshape(moments.shape)
