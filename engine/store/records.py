"""What the store knows of a slide besides its features: where it is, whose it is, and how its last run ended."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import reading

Status = Literal["done", "empty", "failed", "pending"]
OVERWRITE = "--overwrite replaces the stored features"


@dataclass(frozen=True)
class Record:
    id: str
    source: str  # the slide's main file, or the folder of the patches
    status: Status = "pending"
    tiles: int = 0
    reason: str | None = None  # why it is empty or failed
    patient: str | None = None
    fingerprint: str | None = None
    companions: list[str] = field(default_factory=list)
    encoders: list[str] = field(default_factory=list)  # those that `status` speaks of
    dropped: int = 0  # tiles or patches that could not be read
    doubts: list[str] = field(default_factory=list)
    empty_for: str | None = None  # a hash of the request that found no tissue, which need not be tried again
    origin: str | None = None  # the folder, manifest or file that the user named
    copy_of: str | None = None  # the id that stands for the same bytes
    mask: str | None = None  # the fingerprint of the user's mask
    mpp: float | None = None  # from a manifest
    slide_mpp: float | None = None  # from --slide-mpp, which counts only where the file states no scale

    def outdates(self, provenance: dict[str, Any]) -> str | None:
        """Why features with this provenance do not describe the slide as it was last seen. The one rule for that."""
        if self.fingerprint is None:
            return None
        if provenance["fingerprint"] != self.fingerprint:
            return "its source has changed since it was embedded"
        if self.copy_of:
            return f"it is a duplicate of {self.copy_of}"
        if self.mask and provenance.get("mask") not in (None, self.mask):
            return "its mask has changed since it was embedded"
        used, came_from = provenance.get("slide_mpp"), provenance.get("mpp_source")
        given = self.mpp or (self.slide_mpp if came_from == "--slide-mpp" else None)
        if used and given and used != [given, given]:
            return f"it was embedded as {used[0]:g} µm/px, and is now said to be {given:g}"
        if used and not given and came_from == "manifest":
            return f"it was embedded as {used[0]:g} µm/px, which no manifest gives any longer"
        return None

    def done(self, provenance: dict[str, Any]) -> "Record":
        facts = {key: provenance[key] for key in ("tiles", "dropped", "doubts")}
        return replace(self, status="done", reason=None, **facts)

    def failed(self, reason: str) -> "Record":
        return replace(self, status="failed", reason=reason, tiles=0, dropped=0, doubts=[])


def tissue_rule_of(settings: dict[str, Any]) -> int | None:
    """The version of the tissue rule in a feature file's settings. None where the user's masks were used."""
    kind, _, version = str(settings.get("tissue")).partition(" ")
    return int(version) if kind == "rule" else None


KEYS = tuple(key.name for key in fields(Record))


def read_record(path: Path) -> Record | None:
    """None too for a record that a power cut left unfinished: the next run writes it again."""
    with reading(path), suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
        stored = json.loads(path.read_bytes())
        return Record(**{key: stored[key] for key in KEYS if key in stored})
    return None


def write_record(path: Path, record: Record, replace: bool = True) -> None:
    write_atomically(path, json.dumps(vars(record)).encode() + b"\n", replace)
