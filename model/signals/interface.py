"""The interface of a signal: a source of candidates, and of features for any candidate."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from nextitem.model.arrays import Floats, Indices, Mask
from nextitem.model.ranking.batch import AllowedItems, Candidates, QueryBatch, Workspace
from nextitem.model.ranking.features import Features

if TYPE_CHECKING:
    from nextitem.model.ranking.eligibility import Eligibility


@dataclass(slots=True, kw_only=True)
class SignalInput:
    """A batch of queries, with everything that is computed before retrieval."""

    batch: QueryBatch
    allowed: AllowedItems
    eligibility: Eligibility
    workspace: Workspace
    item_count: int
    task_indices: Indices  # [queries], into TASKS
    user_embeddings: Floats  # [queries, hidden_size]: the network's output at [MASK]
    is_encoded: Mask  # [queries]: whether `user_embeddings` has a vector for the query
    is_embedding_only: bool  # whether scores are BERT4Rec's alone
    memo: dict[str, Any] = field(default_factory=dict)  # for what both methods of a signal need


class Signal(Protocol):
    """Neither method's result for one query may depend on the other queries or candidates."""

    @property
    def source_name(self) -> str:
        """The name under which `evaluate` reports the recall of its candidates."""

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The features that `add_features` may write. No two signals share one."""

    def retrieve_candidates(self, inputs: SignalInput, scale: int) -> Indices | None:
        """Return each query's best allowed items.

        Args:
            inputs: The queries.
            scale: Multiplies the signal's candidate count, for longer lists.

        Returns:
            [queries, count] of distinct item indices, padded with -1, in any order. None if the
            signal does not apply to these queries.
        """

    def add_features(self, inputs: SignalInput, candidates: Candidates, features: Features) -> None:
        """Write the signal's features.

        Args:
            inputs: The queries.
            candidates: Each query's items, from any signal.
            features: [len(candidates.items)], in which the signal's features are 0.
        """
