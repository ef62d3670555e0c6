"""Everything an operator can set, read from NEXTITEM_* variables. An empty one means unset."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from nextitem.errors import UserError
from nextitem.model.data.events import parse_currency
from nextitem.model.data.roles import EventRole, EventTypeMapping, parse_event_role

PREFIX = "NEXTITEM_"


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [entry.strip() for entry in value.split(",") if entry.strip()]
    return value


def _parse_type_roles(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [entry.rpartition("=") for entry in value.split(",") if entry.strip()]
    if not all(name.strip() for name, _, _ in pairs):
        raise ValueError("Give pairs such as wish=like, separated by commas")
    return {name.strip(): parse_event_role(role) for name, _, role in pairs}


CommaSeparated = Annotated[frozenset[str], NoDecode, BeforeValidator(_split_commas)]
Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    home: Path = Path("nextitem-data")

    redis_url: str | None = Field(default=None, repr=False)  # may hold a password
    key_prefix: str = Field(default="nextitem", pattern=r"^[\w.:-]+$")
    allow_data_loss: bool = False
    history: int = Field(default=10_000, ge=1)
    user_expiry_days: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    ignored_types: CommaSeparated = frozenset()
    types: Annotated[dict[str, EventRole], NoDecode, BeforeValidator(_parse_type_roles)] = {}

    api_key: Key | None = Field(default=None, repr=False)
    admin_key: Key | None = Field(default=None, repr=False)
    write_key: Key | None = Field(default=None, repr=False)
    allow_no_key: bool | Literal["subnet"] = False
    allowed_hosts: CommaSeparated = frozenset()
    cors_origins: CommaSeparated = frozenset()

    plain_scores: bool = False
    currency: Annotated[str, AfterValidator(parse_currency)] | None = None
    holdout: float = Field(default=0, ge=0, le=0.5)
    catalogue_only: bool | None = None  # None: if the catalogue covers nine in ten events
    sync_seconds: float = Field(default=0.2, ge=0, le=60)
    max_pending: int = Field(default=1_024, ge=1)

    @property
    def has_key(self) -> bool:
        return bool(self.api_key or self.admin_key or self.write_key)

    @cached_property
    def roles(self) -> EventTypeMapping:
        return EventTypeMapping(self.ignored_types, self.types)

    @field_validator("home")
    @classmethod
    def _expand_home(cls, home: Path) -> Path:
        return Path(os.path.expanduser(home))  # unit files and .env files leave a ~ as it is

    @field_validator("ignored_types")
    @classmethod
    def _normalize_types(cls, types: frozenset[str]) -> frozenset[str]:
        return frozenset(map(str.casefold, types))

    @field_validator("cors_origins", "allowed_hosts")
    @classmethod
    def _normalize_hosts(cls, names: frozenset[str]) -> frozenset[str]:
        return frozenset(name.lower().removesuffix("/") for name in names)

    @field_validator("cors_origins")
    @classmethod
    def _validate_origins(cls, origins: frozenset[str]) -> frozenset[str]:
        if not all(re.fullmatch(r"\*|[\w+.-]+://[^/*\s]+", origin) for origin in origins):
            raise ValueError("Give origins such as https://shop.example, separated by commas")
        return origins

    @field_validator("write_key")
    @classmethod
    def _validate_write_key(cls, key: str | None, info: ValidationInfo) -> str | None:
        if key is not None and key in (info.data.get("api_key"), info.data.get("admin_key")):
            raise ValueError("It is published, so it must differ from the API and admin keys")
        return key

    @model_validator(mode="wrap")
    @classmethod
    def _translate_error(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = PREFIX + str(first_error["loc"][0]).upper()
            reason = first_error["msg"].removeprefix("Value error, ")
            raise UserError(f"{name} is not valid. {reason}.") from None
