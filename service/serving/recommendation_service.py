"""Turns list requests into ranking queries, and their rankings into JSON responses."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from pydantic_core import to_json

from nextitem.model.data.histories import EMPTY_ITEM_KEYS, History
from nextitem.model.data.items import remove_cost_fields
from nextitem.model.data.recommendation_id import EXTERNAL_SOURCE
from nextitem.model.ranking.query import EMPTY_HISTORY, Explanation, Query, Ranking
from nextitem.service.analytics.attribution import Attribution
from nextitem.service.analytics.experiments import UNASSIGNED, Assignment
from nextitem.service.health import HealthMonitor
from nextitem.service.metrics import Metrics
from nextitem.service.problems import ProblemError, build_overload_error
from nextitem.service.serving import pagination
from nextitem.service.serving.history_reader import HistoryReader
from nextitem.service.serving.model_manager import ModelManager
from nextitem.service.serving.options import RequestOptions
from nextitem.service.serving.replication import Replication
from nextitem.service.serving.served_model import ServedModel
from nextitem.service.serving.shelves import (
    ShelfCache,
    ShelfConfig,
    build_query,
    get_response_fields,
    validate_options,
    validate_shelf,
)
from nextitem.times import SECOND

_MAX_PENDING_EXPLANATIONS = 256  # leaves admission capacity for requests without `explain`
_EMPTY_RANKING = Ranking([], b"", [], "model", has_more=False)  # of an external arm


class ListRequest(NamedTuple):
    """One list, as any list route describes it."""

    options: RequestOptions
    user_id: str | None = None
    similar_to: str | None = None
    together: Sequence[str] = ()
    trending: bool = False
    candidates: Sequence[str] | None = None
    session: Sequence[str] | None = None  # item ids that follow the stored history

    @property
    def route(self) -> str:
        """The name under which the list is counted if it has no shelf."""
        if self.similar_to is not None:
            return "/similar"
        if self.together:
            return "/together"
        return "/trending" if self.trending else "/recommend"


class _PreparedList(NamedTuple):
    request: ListRequest
    query: Query
    response_fields: Sequence[str]
    includes_costs: bool
    is_degraded: bool
    assignment: Assignment


class RecommendationService:
    def __init__(
        self,
        models: ModelManager,
        histories: HistoryReader,
        replication: Replication,
        health: HealthMonitor,
        shelves: ShelfCache,
        attribution: Attribution,
        metrics: Metrics,
    ) -> None:
        self._models = models
        self._fetch_history = histories.fetch_history
        self._replication = replication
        self._health = health
        self._shelves = shelves
        self._attribution = attribution
        self._counts = metrics.counts
        self._pending_explanations = 0

    async def recommend_list(
        self,
        request: ListRequest,
        *,
        is_admin: bool = True,
        draft: ShelfConfig | None = None,
        is_tracked: bool = True,
    ) -> bytes:
        """Rank one list, and return it as the JSON of a `RecommendationResponse`.

        Args:
            request: The list's inputs and options.
            is_admin: Whether the caller may read costs, and explanations for a stored user.
            draft: A shelf that is not stored, to apply in place of `request.options.shelf`.
            is_tracked: Whether to count the list. A preview is not counted.

        Raises:
            ProblemError: 403, 404 or 422 for an invalid request, and 503 under overload.
        """
        shelf, shelf_name = draft, request.options.shelf
        if shelf is None and shelf_name is not None:
            shelf = self._shelves.by_name.get(shelf_name) or await self._fetch_shelf(shelf_name)
        stored_history = await self._read_history(request.user_id)

        model = self._models.current  # read once, so that one model makes the whole response
        if draft is not None:
            validate_shelf(model, draft)
        history = _append_session(stored_history, request.session)
        prepared = self._prepare_list(
            model, request, shelf, history, stored_history, is_admin, is_tracked
        )
        if prepared.assignment.external:
            ranking = _EMPTY_RANKING
        elif prepared.query.explain:
            [ranking] = await self._explain_page(model, [prepared.query])
        else:
            ranking = await model.rank(prepared.query)
        return orjson.dumps(self._build_response(model, prepared, ranking, is_tracked))

    async def recommend_page(self, requests: Sequence[ListRequest], *, is_admin: bool) -> bytes:
        """Rank lists that share no item, and return them as the JSON of a `PageResponse`.

        The requests that have a user must have the same one. If any is invalid, none is counted.
        """
        shelves = [
            None
            if (name := request.options.shelf) is None
            else self._shelves.by_name.get(name) or await self._fetch_shelf(name)
            for request in requests
        ]
        user_id = next((request.user_id for request in requests if request.user_id), None)
        user_history = await self._read_history(user_id)

        model = self._models.current
        # The network runs once for queries that share a `History` object.
        histories: dict[tuple[str | None, ...], History] = {}
        prepared_lists = []
        for index, (request, shelf) in enumerate(zip(requests, shelves, strict=True)):
            stored_history = EMPTY_HISTORY if request.user_id is None else user_history
            history_key = (request.user_id, *(request.session or ()))
            if history_key not in histories:
                histories[history_key] = _append_session(stored_history, request.session)
            try:
                prepared_lists.append(
                    self._prepare_list(
                        model, request, shelf, histories[history_key], stored_history, is_admin
                    )
                )
            except ProblemError as error:
                raise error.with_location(f"lists[{index}]") from None
        queries = [
            prepared.query for prepared in prepared_lists if not prepared.assignment.external
        ]
        if any(query.explain for query in queries):
            rankings = await self._explain_page(model, queries)
        else:
            rankings = await model.rank_page(queries) if queries else []
        remaining = iter(rankings)
        rankings = [
            _EMPTY_RANKING if prepared.assignment.external else next(remaining)
            for prepared in prepared_lists
        ]
        responses = [
            self._build_response(model, prepared, ranking, is_tracked=True)
            for prepared, ranking in zip(prepared_lists, rankings, strict=True)
        ]
        return orjson.dumps({"lists": responses})

    async def _read_history(self, user_id: str | None) -> History | None:
        """Return None if Redis is unavailable. Also waits for this worker's own pending writes."""
        history_future = None if user_id is None else self._fetch_history(user_id)
        if self._replication.has_pending_writes:
            await self._replication.wait_for_writes()
        return EMPTY_HISTORY if history_future is None else await history_future

    async def _fetch_shelf(self, name: str) -> ShelfConfig:
        return await self._shelves.get_shelf(name, refresh=not self._health.is_degraded)

    def _prepare_list(
        self,
        model: ServedModel,
        request: ListRequest,
        shelf: ShelfConfig | None,
        history: History,
        stored_history: History | None,
        is_admin: bool,
        is_tracked: bool = True,
    ) -> _PreparedList:
        """Validate `request` and build its query. An error in ranking would fail a whole batch."""
        options, user_id, similar_to, together, trending, candidates, _ = request
        if similar_to is not None and not model.has_item(similar_to):
            raise ProblemError(404, "item_id: This item is unknown, or was deleted.")
        is_personal = request.route == "/recommend" and model.bundle and stored_history is not None
        assignment = self._assign_arm(
            options.shelf if is_tracked else None, user_id, is_personal=bool(is_personal)
        )
        if assignment.shelf:
            shelf = self._shelves.by_name[assignment.shelf]
        if self._health.not_ready_reason is None:  # or the catalogue may not be loaded
            validate_options(model, options, shelf)
        query = build_query(
            options,
            shelf,
            history=history,
            served=np.frombuffer(pagination.decode_cursor(options.cursor), "<u8")
            if options.cursor
            else EMPTY_ITEM_KEYS,
            candidates=candidates,
            similar_to=similar_to,
            together=together,
            trending=trending or assignment.held_out,
        )
        if query.explain and user_id is not None and not is_admin:
            raise ProblemError(
                403,
                "explain: This reveals the user's history, "
                "so it needs the key set as NEXTITEM_ADMIN_KEY.",
            )
        is_degraded = stored_history is None or self._health.is_degraded
        response_fields = get_response_fields(options, shelf)
        return _PreparedList(request, query, response_fields, is_admin, is_degraded, assignment)

    def _assign_arm(self, shelf: str | None, user_id: str | None, is_personal: bool) -> Assignment:
        if user_id is None:
            return UNASSIGNED
        assignment = self._attribution.experiments.assign_arm(shelf, user_id, is_personal)
        if assignment.shelf and assignment.shelf not in self._shelves.by_name:
            # This worker has polled a new experiment, and not yet its new shelf.
            return self._assign_arm(None, user_id, is_personal)
        return assignment

    async def _explain_page(self, model: ServedModel, queries: list[Query]) -> list[Ranking]:
        if self._pending_explanations >= _MAX_PENDING_EXPLANATIONS:
            raise build_overload_error()
        self._pending_explanations += len(queries)
        try:
            return await model.explain_page(queries)
        finally:
            self._pending_explanations -= len(queries)

    def _build_response(
        self, model: ServedModel, prepared: _PreparedList, ranking: Ranking, is_tracked: bool
    ) -> dict[str, Any]:
        get_title, assignment = model.item_index.get_title, prepared.assignment
        items: list[dict[str, Any]] = [
            {"item_id": item_id, "score": score, "title": get_title(item_id)}
            for item_id, score in zip(ranking.item_ids, ranking.scores, strict=True)
        ]
        if ranking.explanations:
            for item, explanation in zip(items, ranking.explanations, strict=True):
                item.update(_format_explanation(explanation))
        if prepared.response_fields:
            item_attributes = model.item_index.get_attributes(
                ranking.item_ids, prepared.response_fields
            )
            if not prepared.includes_costs:
                item_attributes = remove_cost_fields(item_attributes)
            for item, attributes in zip(items, item_attributes, strict=True):
                item["attributes"] = orjson.Fragment(to_json(attributes))  # orjson has no big ints
        response: dict[str, Any] = {
            "items": items,
            "source": EXTERNAL_SOURCE if assignment.external else ranking.source,
            "model_version": model.version,
            "recommendation_id": self._record_impression(model, prepared, ranking)
            if is_tracked
            else "preview",
            "cursor": _build_cursor(prepared.query, ranking) if ranking.has_more else None,
        }
        if prepared.is_degraded:
            response["degraded"] = True
        if assignment.held_out:
            response["held_out"] = True
        if assignment.experiment:
            response["experiment"] = {"name": assignment.experiment, "arm": assignment.arm}
        return response

    def _record_impression(
        self, model: ServedModel, prepared: _PreparedList, ranking: Ranking
    ) -> str:
        """Count the list, and return its `recommendation_id`."""
        request, assignment = prepared.request, prepared.assignment
        source = "holdout" if assignment.held_out else ranking.source
        if source == "trending" and not request.trending:
            self._counts["fallback_recommendations",] += 1
        if prepared.is_degraded:
            self._counts["degraded_recommendations",] += 1
        shelf_name = request.options.shelf or request.route
        return self._attribution.record_impression(
            model.version, source, shelf_name, request.user_id, ranking.keys, assignment
        )


def _append_session(stored_history: History | None, session: Sequence[str] | None) -> History:
    """`stored_history` is None if Redis could not be read."""
    history = EMPTY_HISTORY if stored_history is None else stored_history
    return history.append_views(session, int(time.time() * SECOND)) if session else history


def _build_cursor(query: Query, ranking: Ranking) -> str | None:
    has_candidates = query.candidates is not None
    max_depth = pagination.MAX_CANDIDATES if has_candidates else pagination.MAX_PAGINATION_DEPTH
    return pagination.encode_cursor(query.served.tobytes() + ranking.keys, max_depth)


def _format_explanation(explanation: Explanation) -> dict[str, Any]:
    because = [{"item_id": item_id, "weight": weight} for item_id, weight in explanation.because]
    fields: dict[str, Any] = {
        "because": because,
        "signals": explanation.signals,
        "reason": explanation.reason,
    }
    if explanation.placement:
        fields["placed"] = explanation.placement
    return fields
