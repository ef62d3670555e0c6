"""Liveness and readiness."""

from typing import Literal

from pydantic import BaseModel, Field

from nextitem.service.health import ProblemCode


class Liveness(BaseModel):
    status: Literal["ok"] = "ok"


class HealthProblemResponse(BaseModel):
    code: ProblemCode
    detail: str


class Readiness(BaseModel):
    status: Literal["ready"] = "ready"
    model_version: str | None
    degraded: bool = Field(description="Whether there is any problem.")
    problems: list[HealthProblemResponse]
    durability: str = Field(description="Redis's persistence, replication and eviction policy.")
