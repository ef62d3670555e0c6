"""Responses of the model routes."""

from pydantic import BaseModel, Field

from nextitem.model.bundle.activations import Activation
from nextitem.model.bundle.manifest import Manifest


class ModelListResponse(BaseModel):
    current: str | None
    serving: str | None = Field(description="Not `current` while that loads, or if it is damaged.")
    previous: str | None = Field(description="What a rollback would make current.")
    models: list[Manifest] = Field(description="Newest first.")
    damaged: dict[str, str] = Field(description="The error of each version that does not open.")
    history: list[Activation] = Field(description="Each change of `current`, newest first.")


class CurrentModelResponse(BaseModel):
    current: str
