"""What a model learns: a class, a measured value, or the time until an event such as death."""

from dataclasses import dataclass
from typing import Literal

TargetKind = Literal["class", "value", "survival"]


@dataclass(frozen=True)
class Target:
    """What is read from the label tables. A value is in the label column, as a class is."""

    kind: TargetKind = "class"
    time_column: str | None = None  # None is the column called time
    event_column: str | None = None  # None is the column called event

    def columns(self) -> dict[str, str]:
        """The columns that it needs besides those of `TableOptions`, by role. The label column is then not read."""
        if self.kind != "survival":
            return {}
        return {"time": self.time_column or "time", "event": self.event_column or "event", "label": "none"}
