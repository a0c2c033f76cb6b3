"""What the store knows of a slide besides its features: where it is, whose it is, and how its last run ended."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Literal

from slidewise.engine.store.atomic import write_atomically

Status = Literal["done", "empty", "failed", "pending"]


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


def read_record(path: Path) -> Record | None:
    """None too for a record that a power cut left unfinished: the next run writes it again."""
    try:
        stored = json.loads(path.read_bytes())
        return Record(**{key.name: stored[key.name] for key in fields(Record) if key.name in stored})
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def write_record(path: Path, record: Record) -> None:
    write_atomically(path, json.dumps(asdict(record), indent=1).encode())
