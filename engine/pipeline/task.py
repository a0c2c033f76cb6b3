"""What passes between the calling process and its workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from slidewise.engine.core.identity import stored_settings
from slidewise.engine.core.settings import LOSSY, MICROSCOPE_MPP, Settings
from slidewise.engine.core.validation import check_range, checked
from slidewise.engine.encoders.agreement import LOSSY_VERSION, Agreement
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.inputs.source import Source
from slidewise.engine.store.records import Record, Status
from slidewise.engine.store.store import Store
from slidewise.engine.tissue.rule import RULE_VERSION

STORED_SETTINGS = ("mpp", "tile", "overlap", "min_tissue", "icc", "dtype", "precision")  # fixed by the format
OnProgress = Callable[[int, int], None]  # the tiles of one slide that are done, and their total


@dataclass(frozen=True)
class Loaded:
    """A worker's encoders, by folder name, each with what identifies it."""

    encoders: dict[str, dict[str, Any]]
    device: str
    gpus: int
    presets: dict[str, Preset] = field(default_factory=dict)  # which say at what scale each is meant to be used


@dataclass(frozen=True)
class Request:
    """What one run asks of every source."""

    settings: Settings
    slide_mpp: float | None = None
    own_masks: bool = False
    overwrite: bool = False
    retile: bool = False  # replace the features of a slide only if today's tissue rule gives it other tiles
    region_classes: tuple[str, ...] | None = None  # None without --regions, and empty for all classes

    def __post_init__(self) -> None:
        object.__setattr__(self, "slide_mpp", checked("slide_mpp", self.slide_mpp, float | None))
        check_range("slide_mpp", self.slide_mpp, *MICROSCOPE_MPP)

    def identity(self, encoder: dict[str, Any]) -> dict[str, Any]:
        """What all the files in one encoder's folder have in common. Only a lossy precision is named."""
        settings = stored_settings(self.settings, STORED_SETTINGS) | {"lossy_version": LOSSY_VERSION}
        if self.settings.precision not in LOSSY:
            del settings["precision"], settings["lossy_version"]
        if self.region_classes is not None:
            settings["regions"] = list(self.region_classes) or "all"
        return {**encoder, **settings, "tissue": "masks" if self.own_masks else f"rule {RULE_VERSION}"}


@dataclass(frozen=True)
class Task:
    """One source that a worker is to embed."""

    source: Source
    request: Request
    store: Store
    encoders: list[str]  # those that still lack it
    fingerprint: str
    mask_fingerprint: str | None
    tiles_from: str | None = None  # an encoder whose stored tiles, chosen by an older tissue rule, are to be used
    shrunk: bool = False  # it is a stored part of a patch folder, and has lost patches

    def mismatch(self, provenance: dict[str, Any]) -> str | None:
        """Why a stored file is not what this task would produce."""
        given = Record(
            self.source.id,
            str(self.source.path),
            fingerprint=self.fingerprint,
            mask=self.mask_fingerprint,
            mpp=self.source.mpp,
            slide_mpp=self.request.slide_mpp,
        )
        return given.outdates(provenance)


@dataclass(frozen=True)
class Outcome:
    """How a task ended."""

    status: Status
    reason: str | None = None
    tiles: int = 0
    dropped: int = 0
    doubts: list[str] = field(default_factory=list)
    mpp_source: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # by stage, summed over threads
    agreement: dict[str, Agreement] = field(default_factory=dict)  # with float32, by encoder
    same_tiles: list[str] = field(default_factory=list)  # the encoders whose files retiling left as they were
    note: str | None = None  # what the user should hear of the worker
