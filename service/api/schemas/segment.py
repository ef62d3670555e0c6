"""Bodies of Segment's HTTP API. `nextitem.segment` interprets the messages."""

import json
from typing import Any

from pydantic import BaseModel, Field

from nextitem.service.api.schemas.common import FieldError, build_example_config
from nextitem.service.api.schemas.events import IngestResponse
from nextitem.service.problems import build_validation_error
from nextitem.service.validation import MAX_BATCH_SIZE

SegmentMessage = dict[str, Any]


class SegmentBatch(BaseModel):
    batch: list[Any] = Field(max_length=MAX_BATCH_SIZE, description="Messages, each with a `type`.")
    sent_at: Any = Field(None, alias="sentAt", description="The sender's clock, as it sends.")


class SegmentResponse(IngestResponse):
    model_config = build_example_config(
        success=True, accepted=2, duplicates=0, merged=0, without_product=1, rejected=0, errors=[]
    )

    success: bool
    merged: int = Field(description="Events that moved from an anonymous user to a known one.")
    without_product: int = Field(description="Messages that had no product and merged no users.")
    rejected: int = Field(description="Messages that were skipped as invalid or forbidden.")
    errors: list[FieldError] = Field(description="The causes, for the first ten.")


def parse_message(body: bytes) -> SegmentMessage:
    """Accept NaN, invalid UTF-8 and huge integers, so that they fail one message and no batch."""
    try:
        message = json.loads(body.decode(errors="surrogateescape"), parse_int=str, strict=False)
    except ValueError, RecursionError:
        raise build_validation_error("body", "Send JSON in UTF-8") from None
    if not isinstance(message, dict):
        raise build_validation_error("body", "Send a JSON object")
    return message


def parse_batch(body: bytes) -> SegmentBatch:
    document = parse_message(body)
    if not isinstance(document.get("batch"), list):
        raise build_validation_error("batch", "Give a list of messages")
    return SegmentBatch.model_validate(document)
