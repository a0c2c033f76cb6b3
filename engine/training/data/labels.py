"""The classes of some tiles of a corpus, where its folders or manifests give them, and whose tiles they are."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from slidewise.engine.inputs.patients import numbered_patient_in, patient_key, patient_of, source_image_in
from slidewise.engine.inputs.source import without_suffix
from slidewise.engine.inputs.splits import class_of, split_of
from slidewise.engine.training.data.corpus import Corpus

MAX_CLASSES = 200
# slide7, tumor_001 and S19-0042 are slides. 0, G3, 01_TUMOR and grade_2 are classes.
NUMBERED_SLIDE = re.compile(r"\d{3}|(slide|wsi|scan|biopsy|sample|specimen|case|image|img)[ _.-]?\d", re.IGNORECASE)
GroupKind = Literal["patient", "slide", "tile"]


class Labelled(NamedTuple):
    """One tile's class, and the widest group that it is known to belong to."""

    label: str
    kind: GroupKind
    group: str


@dataclass(frozen=True, eq=False)
class TileLabels:
    """Those of some tiles that can be scored: each has a class, which a tile of another group has too."""

    rows: np.ndarray  # (n,): their places among the tiles that were asked about
    labels: np.ndarray  # (n,): indices into `classes`
    groups: np.ndarray  # (n,): from 0, without gaps
    classes: list[str]
    kinds: Counter[GroupKind]  # how many of the tiles are grouped in each way


def labels_of(corpus: Corpus, ids: np.ndarray) -> TileLabels | None:
    """None unless at least two classes each have tiles of two groups."""
    tiles = {row: tile for row, each in enumerate(ids.tolist()) if (tile := _labelled(corpus, each))}
    groups_by_class = defaultdict(set)
    for tile in tiles.values():
        groups_by_class[tile.label].add(tile.group)
    classes = sorted(label for label, groups in groups_by_class.items() if len(groups) > 1)
    if len(classes) < 2 or len(groups_by_class) > MAX_CLASSES:
        return None
    tiles = {row: tile for row, tile in tiles.items() if tile.label in classes}
    return TileLabels(
        rows=np.array(list(tiles)),
        labels=np.array([classes.index(tile.label) for tile in tiles.values()]),
        groups=np.unique([tile.group for tile in tiles.values()], return_inverse=True)[1],
        classes=classes,
        kinds=Counter(tile.kind for tile in tiles.values()),
    )


def _labelled(corpus: Corpus, tile: int) -> Labelled | None:
    """A corpus may have been told to take other splits than train. Their labels are not looked at even then."""
    member, (where,) = corpus.locate(tile)
    source = member.source
    if source.patches:
        name = f"{source.path.name}/{source.patches[where]}"  # the folder that the user named may be a class
        label = class_of(name)
        if label and _names_a_slide(label):
            return None
        slide = source_image_in(name.rpartition("/")[2], label)
    else:
        name = slide = source.id
        label = source.label
    if not label or (source.split or split_of(name, is_slide=not source.patches)) not in (None, "train"):
        return None
    label = label.strip().casefold()
    patient = patient_of(name, source.patient) or numbered_patient_in(name)
    if patient:
        return Labelled(label, "patient", f"patient {patient_key(patient)}")
    return Labelled(label, "slide", f"slide {slide}") if slide else Labelled(label, "tile", f"tile {tile}")


def _names_a_slide(folder: str) -> bool:
    """Tilers write a folder for each slide. As classes, these would reward an encoder for telling stains apart."""
    return bool(NUMBERED_SLIDE.search(folder)) or without_suffix(folder) != folder
