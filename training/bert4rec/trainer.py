"""Trains a BERT4Rec network, or resumes one from a bundle, and fine-tunes it on newer events."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from nextitem.model.arrays import Floats, Mask
from nextitem.model.bert4rec.context import (
    GAP_BUCKET_COUNT,
    POSITIVE_ROLE_COUNT,
    compute_context_ids,
)
from nextitem.model.bert4rec.embeddings import ItemEmbeddings
from nextitem.model.bert4rec.encoder import Encoder
from nextitem.model.bert4rec.network import Bert4Rec
from nextitem.model.bundle.artifacts import load_embeddings
from nextitem.model.bundle.manifest import TrainingCurvePoint
from nextitem.model.data.items import Item
from nextitem.training.bert4rec.export import ENCODER_WEIGHTS_FILE, TorchEncoder, export_network
from nextitem.training.bert4rec.initialization import (
    initialize_embeddings,
    initialize_new_item_embeddings,
)
from nextitem.training.bert4rec.loop import ProgressCallback, TrainingJob, run_training_loop
from nextitem.training.bert4rec.popularity import PopularityPrior
from nextitem.training.bert4rec.schedule import (
    TrainingSchedule,
    plan_fine_tuning,
    plan_full_training,
)
from nextitem.training.bert4rec.token_embeddings import fit_vocabulary
from nextitem.training.dataset import EndOffsets, EventLog, concatenate_ranges
from nextitem.training.evaluation.metrics import Ranks
from nextitem.training.hyperparameters import Hyperparameters

Validator = Callable[[ItemEmbeddings, Encoder], Ranks]

_MIN_CONTEXT_EVENTS = 50  # to learn the embedding of a gap bucket or a role


class Bert4RecTrainer:
    """Every `log` argument must hold only positive events."""

    def __init__(
        self, hyperparameters: Hyperparameters, seed: int, catalogue: Mapping[str, Item]
    ) -> None:
        torch.manual_seed(seed)
        self._hyperparameters, self._rng = hyperparameters, np.random.default_rng(seed)
        self._config = hyperparameters.config
        self._catalogue = {} if self._config.paper else catalogue
        self._network = Bert4Rec(self._config, 0, hyperparameters.dropout).eval()
        self._item_ids: Sequence[str] = []
        self._user_counts: Floats = np.empty(0, np.float32)
        self._popularity: Floats = np.empty(0, np.float32)

    def fit(
        self,
        log: EventLog,
        time_limit_seconds: float | None,
        validator: Validator | None,
        report_progress: ProgressCallback,
    ) -> list[TrainingCurvePoint]:
        """Train a new network.

        Args:
            log: The training events.
            time_limit_seconds: If given, replaces the hyperparameters' step count.
            validator: Ranks the validation cases, for the curve and for early stopping. Its
                embeddings have no vocabulary.
            report_progress: Called after each step.
        """
        self._network = Bert4Rec(self._config, len(log.item_ids), self._hyperparameters.dropout)
        if not self._config.paper:
            embeddings = initialize_embeddings(log, self._config.width, self._rng)
            self._network.item_embeddings.data[:, :-1] = torch.from_numpy(embeddings)
        schedule = plan_full_training(log, self._hyperparameters)
        return self._run_schedule(log, schedule, time_limit_seconds, validator, report_progress)

    def load_weights(self, bundle_directory: Path) -> None:
        """Replaces `fit`. The bundle must have the current format and the same config."""
        with np.load(bundle_directory / ENCODER_WEIGHTS_FILE) as weights:
            state = {name: torch.from_numpy(weights[name]) for name in weights}
        self._network.encoder.load_state_dict(state)
        embeddings = load_embeddings(bundle_directory)
        matrix = np.column_stack([embeddings.vectors, embeddings.bias])
        self._network.item_embeddings.data = torch.from_numpy(matrix)
        self._item_ids, self._user_counts = embeddings.item_ids, embeddings.user_counts
        self._popularity = embeddings.popularity

    def fine_tune(
        self,
        log: EventLog,
        trained_ends: EndOffsets,
        time_limit_seconds: float | None,
        report_progress: ProgressCallback,
    ) -> list[TrainingCurvePoint]:
        """Train briefly on each user's events from `trained_ends` on."""
        is_trained = self._reindex_embeddings(log)
        schedule = plan_fine_tuning(log, trained_ends, is_trained, self._hyperparameters, self._rng)
        if not is_trained.all():
            embeddings = self._network.item_embeddings.data.numpy()[:, :-1]
            events = concatenate_ranges(schedule.spans.starts, schedule.spans.ends)
            embeddings[~is_trained] = initialize_new_item_embeddings(
                log, events, embeddings, is_trained, self._rng
            )
        return self._run_schedule(log, schedule, time_limit_seconds, None, report_progress)

    def export(self, output_directory: Path) -> None:
        embeddings = self._copy_embeddings()
        vocabulary = fit_vocabulary(embeddings, self._catalogue)
        export_network(self._network, replace(embeddings, vocabulary=vocabulary), output_directory)

    def _copy_embeddings(self) -> ItemEmbeddings:
        matrix = self._network.item_embeddings.detach().cpu().numpy()
        vectors, bias = matrix[:, :-1].copy(), matrix[:, -1].copy()
        return ItemEmbeddings(self._item_ids, vectors, bias, self._popularity, self._user_counts)

    def _reindex_embeddings(self, log: EventLog) -> Mask:
        """Reorder the embeddings by `log.item_ids`, and return which of those were trained."""
        row_by_id = {item_id: row for row, item_id in enumerate(self._item_ids)}
        rows = np.array([row_by_id.get(item_id, -1) for item_id in log.item_ids])
        matrix = self._network.item_embeddings.data.numpy()[rows]
        matrix[rows < 0] = 0
        self._network.item_embeddings.data = torch.from_numpy(matrix)
        return rows >= 0

    def _run_schedule(
        self,
        log: EventLog,
        schedule: TrainingSchedule,
        time_limit_seconds: float | None,
        validator: Validator | None,
        report_progress: ProgressCallback,
    ) -> list[TrainingCurvePoint]:
        def validate() -> Ranks:
            assert validator
            return validator(self._copy_embeddings(), TorchEncoder(self._network))

        prior = PopularityPrior.from_log(log)
        if self._config.paper:
            prior = prior.to_uniform()
        self._item_ids, self._user_counts = log.item_ids, prior.user_counts
        self._popularity = prior.final
        seed = int(self._rng.integers(2**31))
        job = TrainingJob(log, schedule, prior, self._hyperparameters, time_limit_seconds, seed)
        curve = run_training_loop(
            self._network, job, validate if validator else None, report_progress
        )
        if self._config.context:
            self._replace_rare_contexts(log)
        return curve

    def _replace_rare_contexts(self, log: EventLog) -> None:
        """Overwrite the embeddings of gaps and roles that are rare in `log`, and so untrained.

        A rare gap bucket gets the nearest frequent one's, and a rare role the most frequent one's.
        """
        context_ids = compute_context_ids(log.offsets, log.times, log.roles)
        counts = np.bincount(context_ids, minlength=GAP_BUCKET_COUNT * POSITIVE_ROLE_COUNT)
        table = counts.reshape(GAP_BUCKET_COUNT, POSITIVE_ROLE_COUNT)
        gap_counts, role_counts = table.sum(1), table.sum(0)
        frequent_gaps = 1 + np.flatnonzero(gap_counts[1:] >= _MIN_CONTEXT_EVENTS)
        gap_sources = np.zeros(GAP_BUCKET_COUNT, np.intp)  # bucket 0 is the unknown gap
        if len(frequent_gaps):
            distances = np.abs(np.arange(1, GAP_BUCKET_COUNT)[:, None] - frequent_gaps)
            gap_sources[1:] = frequent_gaps[distances.argmin(1)]
        role_sources = np.where(
            role_counts >= _MIN_CONTEXT_EVENTS, np.arange(POSITIVE_ROLE_COUNT), role_counts.argmax()
        )
        encoder = self._network.encoder
        encoder.gap_embeddings.data = encoder.gap_embeddings.data[gap_sources]
        encoder.role_embeddings.data = encoder.role_embeddings.data[role_sources]
