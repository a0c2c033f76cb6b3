"""What the store knows of a slide besides its features: where it is, whose it is, and how its last run ended."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import reading
from slidewise.engine.core.progress import Notice, code_of

Status = Literal["done", "empty", "failed", "pending"]
Provenance = dict[str, Any]  # the header of one feature file
OVERWRITE = "--overwrite replaces the stored features"
UNCODED = code_of("")  # the code of a warning that was stored without one


@dataclass(frozen=True)
class Record:
    """One slide, or one part of a folder of patches, as the last run saw it."""

    id: str
    source: str  # the slide's main file or URL, or the patches' folder; empty for features imported without a slide
    status: Status = "pending"
    tiles: int = 0
    reason: str | None = None  # why it is empty or failed
    patient: str | None = None
    fingerprint: str | None = None
    companions: list[str] = field(default_factory=list)
    encoders: list[str] = field(default_factory=list)  # those that `status` speaks of
    dropped: int = 0  # tiles or patches that could not be read
    doubts: list[str] = field(default_factory=list)  # its warnings, each a `Notice` with a code
    empty_for: str | None = None  # a hash of the request that found no tissue, which need not be tried again
    origin: str | None = None  # the folder, manifest or file that the user named
    copy_of: str | None = None  # the id that stands for the same bytes
    mask: str | None = None  # the fingerprint of the user's mask
    mpp: float | None = None  # from a manifest
    slide_mpp: float | None = None  # from --slide-mpp, which counts only where the file states no scale
    tissue_rule: int | None = None  # the version of the rule that chose its tiles; None for masks and patches
    same_tiles_under: dict[str, int] = field(default_factory=dict)  # by encoder, a later rule that keeps its tiles
    version: str | None = None  # of a URL's files, by their server: while it holds, so does the fingerprint

    def outdates(self, provenance: Provenance) -> str | None:
        """Why features with this provenance do not describe the slide as it was last seen. None if they do."""
        if self.fingerprint is None:
            return None
        if lacks_slide(provenance):
            return "it was imported without its slide, which the store now has; run `slidewise import` again"
        if provenance["fingerprint"] != self.fingerprint:
            return "its source has changed since it was embedded"
        if self.copy_of:
            return f"it is a duplicate of {self.copy_of}"
        if self.mask and provenance.get("mask") not in (None, self.mask):
            changed = "regions have" if "regions" in provenance["settings"] else "mask has"
            return f"its {changed} changed since it was embedded"
        used = provenance.get("slide_mpp")
        came_from = provenance.get("mpp_source")
        given = self.mpp or (self.slide_mpp if came_from == "--slide-mpp" else None)
        if used and given and used != [given, given]:
            return f"it was embedded as {used[0]:g} µm/px, and is now said to be {given:g}"
        if used and not given and came_from == "manifest":
            return f"it was embedded as {used[0]:g} µm/px, which no manifest gives any longer"
        return None

    def rule_of(self, encoder: str, provenance: Provenance) -> int | None:
        """The newest tissue rule known to give the tiles in this encoder's file. None for masks and patches."""
        made_with = tissue_rule_of(provenance["settings"])
        if made_with is None or provenance.get("format") == "patches":
            return None
        return max(made_with, self.same_tiles_under.get(encoder, 0))

    @property
    def rule_that_found_nothing(self) -> int | None:
        """The tissue rule by which an empty slide is empty. Records did not name it while there was only one."""
        if self.tissue_rule is not None or self.mask or self.copy_of or not self.empty_for:
            return self.tissue_rule
        return 1

    def oldest_rule(self, files: Mapping[str, Provenance]) -> int | None:
        """The oldest tissue rule among the slide's feature files, which are given by encoder."""
        rules = [self.rule_of(encoder, provenance) for encoder, provenance in files.items()]
        return min((rule for rule in rules if rule is not None), default=None)

    def done(self, files: Mapping[str, Provenance]) -> "Record":
        """The record of a finished slide, whose feature files are given by encoder."""
        first = next(iter(files.values()))
        return replace(
            self,
            status="done",
            reason=None,
            tiles=first["tiles"],
            dropped=first["dropped"],
            doubts=merged_doubts(stored_doubts(provenance) for provenance in files.values()),
            tissue_rule=self.oldest_rule(files),
        )

    def failed(self, reason: str) -> "Record":
        """The record of a slide that has no usable features, for this reason."""
        return replace(self, status="failed", reason=reason, tiles=0, dropped=0, doubts=[], tissue_rule=None)


KEYS = tuple(key.name for key in fields(Record))


def lacks_slide(provenance: Provenance) -> bool:
    """Whether the features were imported without their slide. Their fingerprint is then that of their values."""
    return "imported" in provenance and provenance["fingerprint"] == provenance["imported"]["values"]


def tissue_rule_of(settings: Mapping[str, Any]) -> int | None:
    """The version of the tissue rule in a feature file's settings. None where the user's masks were used."""
    kind, _, version = str(settings.get("tissue")).partition(" ")
    return int(version) if kind == "rule" else None


def doubts_to_store(doubts: Iterable[str]) -> dict[str, list[str]]:
    """Warnings as a record and a feature file hold them: their texts, and their codes in the same order."""
    doubts = list(doubts)
    return {"doubts": doubts, "doubt_codes": [code_of(doubt) for doubt in doubts]}


def stored_doubts(stored: Mapping[str, Any]) -> list[str]:
    """The reverse of `doubts_to_store`."""
    texts = stored.get("doubts", [])
    codes = stored.get("doubt_codes", [])[: len(texts)]
    return [Notice(code, text) for code, text in zip_longest(codes, texts, fillvalue=UNCODED)]


def merged_doubts(lists: Iterable[Iterable[str]]) -> list[str]:
    """Several accounts of one slide as one. Each kind of warning is taken from the first account that has it."""
    merged: list[str] = []
    for doubts in lists:
        known = {code_of(doubt) for doubt in merged} - {UNCODED}
        merged += [doubt for doubt in doubts if doubt not in merged and code_of(doubt) not in known]
    return merged


def read_record(path: Path) -> Record | None:
    """None where there is no record, or a power cut left it unfinished: the next run writes it again."""
    with reading(path):
        try:
            stored = json.loads(path.read_bytes())
            record = Record(**{key: stored[key] for key in KEYS if key in stored})
            return replace(record, doubts=stored_doubts(stored)) if record.doubts else record
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
            return None


def write_record(path: Path, record: Record, replace: bool = True) -> None:
    """Write the record whole or not at all. With `replace=False`, one that is already there stays."""
    content = json.dumps(vars(record) | doubts_to_store(record.doubts))
    write_atomically(path, content.encode() + b"\n", replace)
