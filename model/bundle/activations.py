"""The current model version, the rollback targets, and the history of activations."""

from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, Field

MAX_RETAINED_VERSIONS = 5  # of the newest bundles, and again of the most recently activated
_MAX_HISTORY_LENGTH = 50

ActivationAction = Literal["trained", "activated", "rolled_back"]


class Activation(BaseModel, frozen=True):
    time: datetime
    action: ActivationAction
    version: str = Field(description="The model that became current.")
    replaced: str | None = Field(description="The model that was current until then.")
    events: int = Field(description="The number of events that `version` was trained on.")


class ActivationState(BaseModel, frozen=True):
    versions: tuple[str, ...] = ()  # the current version, then the rollback targets in order
    history: tuple[Activation, ...] = ()  # oldest first

    @property
    def current(self) -> str | None:
        return self.versions[0] if self.versions else None

    def record_activation(self, action: ActivationAction, version: str, event_count: int) -> Self:
        """Return the state in which `version`, trained on `event_count` events, is current."""
        if action == "rolled_back":
            versions = self.versions[self.versions.index(version) :]
        else:
            versions = (version, *(other for other in self.versions if other != version))
        activation = Activation(
            time=datetime.now(UTC),
            action=action,
            version=version,
            replaced=self.current,
            events=event_count,
        )
        history = (*self.history, activation)[-_MAX_HISTORY_LENGTH:]
        return type(self)(versions=versions[:MAX_RETAINED_VERSIONS], history=history)

    def get_rolled_back_event_count(self) -> int | None:
        """The largest event count of a once-current model that is newer than the current one."""
        current = self.current or ""  # versions start with a timestamp
        return max((a.events for a in self.history if a.version > current), default=None)
