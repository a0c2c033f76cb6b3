"""What a feature file says of how it was made, and the warnings that go with it."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.progress import Notice
from slidewise.engine.encoders.agreement import DOUBTFUL_COSINE, MIN_MIXED_COSINE, Agreement
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.encoders.snapshots import Seen
from slidewise.engine.encoders.spec import absolute_spec, with_commits
from slidewise.engine.inputs.patients import patient_of
from slidewise.engine.pipeline.runner import Runner
from slidewise.engine.pipeline.task import Task
from slidewise.engine.slides.base import Slide
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Provenance, doubts_to_store
from slidewise.engine.tissue.scale import Scale
from slidewise.engine.tissue.tiling import Tiling

MAX_DROPPED_SHARE = 0.1
ONE_CHUNK_TILES = 9  # so many tiles can touch one broken chunk, which alone does not fail a small slide
LIBRARIES = ("slidewise", "torch", "timm", "tifffile", "imagecodecs", "simplejpeg", "openslide-bin")
BUILDERS = {"transformers": ["transformers"], "repository": ["transformers"], "open_clip": ["open_clip_torch"]}


@dataclass
class Tally:
    """What is learnt about a source while it is encoded, besides its features."""

    kept: np.ndarray  # (N,) bool: the tiles that could be read
    scores: list[np.ndarray] = field(default_factory=list)  # (n, 2) for each batch: share of tissue, and focus
    precisions: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by encoder
    agreement: dict[str, Agreement] = field(default_factory=dict)  # of a lower precision with float32, by encoder

    def add_stored(self, encoder: str, provenance: Provenance) -> None:
        """Account for rows that are taken over from the file with this provenance."""
        self.precisions[encoder].update(provenance["precision"].split(" and "))
        if "cosine_to_float32" in provenance:
            stored = Agreement(**provenance["cosine_to_float32"])
            self.agreement[encoder] = self.agreement[encoder] + stored if encoder in self.agreement else stored

    def distrusts_int16(self, encoder: str) -> bool:
        """Whether this encoder ran in int16, and either failed its check or was checked on no tile."""
        found = self.agreement.get(encoder)
        passed = found is not None and found.worst >= MIN_MIXED_COSINE
        return "int16" in self.precisions[encoder] and not passed

    def lossy_doubts(self, precision: str) -> list[str]:
        """A warning for each encoder whose features are far from those of float32."""
        return [
            Notice("lossy-precision", f"{precision} is coarse for {name} here: {found}")
            for name, found in self.agreement.items()
            if found.worst < DOUBTFUL_COSINE
        ]


@dataclass(frozen=True)
class Contents:
    """What the feature files of one source have in common, whatever their encoder."""

    dataset: str  # the name under which `places` is stored: coords or paths
    places: np.ndarray  # where each row came from
    columns: dict[str, np.ndarray]  # other datasets with a value for each row
    dropped: int
    doubts: list[str]
    facts: dict[str, Any]  # for the provenance
    place_attributes: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    tissue: str | None = None  # what chose the tiles, where that was not this run

    def on_tiles_of(self, earlier: SlideFeatures, kept: np.ndarray) -> "Contents":
        """The same, where the tiles are those of a stored file. `kept` says which of them could be read."""
        attrs = earlier.attrs
        return replace(
            self,
            places=np.asarray(earlier.coords)[kept],
            dropped=self.dropped + earlier.provenance["dropped"],
            facts=self.facts | {"removed_mm2": earlier.provenance["removed_mm2"]},
            place_attributes={key: attrs.get(key, value) for key, value in self.place_attributes.items()},
            tissue=earlier.provenance["settings"]["tissue"],
        )


def slide_facts(task: Task, slide: Slide, scale: Scale, tiling: Tiling) -> dict[str, Any]:
    """The part of the provenance that a slide has and patches have not."""
    has_profile = slide.icc_profile is not None
    return {
        "format": slide.format,
        "slide_mpp": list(scale.mpp),
        "mpp_source": scale.source,
        "stated_scale": slide.scale.raw,
        "mask": task.mask_fingerprint,
        "bounds": slide.bounds,
        "removed_mm2": tiling.removed_mm2,
        "icc": {"present": has_profile, "applied": has_profile and task.request.settings.icc},
    }


def provenance_of(
    task: Task, encoder: Encoder, identity: dict[str, Any], contents: Contents, tally: Tally, runner: Runner
) -> Provenance:
    """The header of one encoder's file. `identity` holds the settings of its folder."""
    provenance = {
        "fingerprint": task.fingerprint,
        "tiles": len(contents.places),
        "dropped": contents.dropped,
        **contents.facts,
        **doubts_to_store(contents.doubts),
        "encoder": encoder.name,
        "spec": with_commits(absolute_spec(encoder.spec), encoder.commits),
        "weights_hash": encoder.weights_hash,
        "settings": identity | {"tissue": contents.tissue or identity["tissue"]},
        "precision": " and ".join(sorted(tally.precisions[encoder.name])),
        "device": runner.device.type,
        "batch": runner.batch,
        "versions": _versions(encoder.preset.library),
    }
    seen = _trained_on(task, encoder.seen, contents)
    if seen:
        provenance["trained_on"] = seen
    if encoder.name in tally.agreement:
        provenance["cosine_to_float32"] = asdict(tally.agreement[encoder.name])
    return provenance


def check_dropped(kept: np.ndarray, things: str, why: str) -> list[str]:
    """A warning if some of the `things` could not be read, and an error if too many could not."""
    dropped = int((~kept).sum())
    message = f"{dropped:,} of its {len(kept):,} {things} could not be read ({why})"
    if dropped > max(MAX_DROPPED_SHARE * len(kept), min(ONE_CHUNK_TILES, len(kept) // 2)):
        raise SlideError(f"it is damaged: {message}, and the limit is {MAX_DROPPED_SHARE:.0%}")
    return [Notice("unreadable-tiles", message)] if dropped else []


def _trained_on(task: Task, seen: Seen, contents: Contents) -> bool | list[int]:
    """Whether the encoder's training saw this slide or its patient; of patches, which rows it saw."""
    if seen.holds(task.fingerprint, patient_of(task.source.id, task.source.patient)):
        return True
    marks = contents.columns.get("fingerprints", ())
    return [row for row, mark in enumerate(marks) if seen.holds(mark.decode())]


@cache
def _versions(builder: str) -> dict[str, str]:
    return {name: version(name) for name in (*LIBRARIES, *BUILDERS.get(builder, ()))}
