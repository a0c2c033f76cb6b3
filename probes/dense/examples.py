"""Find a task's images in a folder, each with its class, its mask or its boxes."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.text import some
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.names import Names
from slidewise.engine.inputs.source import Source, without_suffix
from slidewise.engine.inputs.splits import class_of, split_of
from slidewise.engine.tissue.scale import Scale
from slidewise.probes.cohort.classes import ClassMap
from slidewise.probes.cohort.table import Cohort
from slidewise.probes.dense.coco import FORMS, Listed, choose_classes, read_coco
from slidewise.probes.dense.settings import Classify, Detect, Tuning
from slidewise.probes.scoring.intervals import Estimate

IMAGES = "images"
MASKS = "masks"
MASK_ENDING = re.compile(r"[ _.-](mask|masks|anno|label|labels|seg|gt)$", re.IGNORECASE)


@dataclass(frozen=True)
class Boxes:
    """The true or the detected objects of one image."""

    corners: np.ndarray  # (N, 4) x1, y1, x2, y2 in level-0 pixels
    classes: np.ndarray  # (N,) numbered from 0; -1 for a look-alike, which is background
    scores: np.ndarray  # (N,)

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, rows: np.ndarray) -> "Boxes":
        return Boxes(self.corners[rows], self.classes[rows], self.scores[rows])

    @property
    def centres(self) -> np.ndarray:
        """(N, 2): x and y."""
        return (self.corners[:, :2] + self.corners[:, 2:]) / 2


@dataclass(frozen=True)
class Example:
    """One labelled image. Its fields are filled in as they become known."""

    source: Source  # whose id is its path below the data's folder
    split: str | None = None  # train, val or test
    group: str = ""  # what is kept on one side of the split
    label: str | None = None
    mask: Path | None = None
    boxes: Boxes | None = None
    size: tuple[int, int] = (0, 0)
    scale: Scale | None = None
    fingerprint: str = ""

    @property
    def id(self) -> str:
        """Its path below the data's folder."""
        return self.source.id


@dataclass
class Found:
    """A task's images and classes, with what the user should hear about them."""

    examples: list[Example]
    classes: tuple[str, ...]
    notes: list[str] = field(default_factory=list)  # how the data was read
    warnings: list[str] = field(default_factory=list)
    cohort: Cohort | None = None  # a row for each example, once they have been divided
    site_only_auc: Estimate | None = None  # where their classes and several sites are known

    def subset(self, name: str) -> list[Example]:
        """The examples of train, val or test."""
        return [example for example in self.examples if example.split == name]


def find_examples(data: Path, out: Path, settings: Tuning) -> Found:
    """The labelled images of a task, not yet divided.

    Args:
        data: The folder of images or, for detection, a COCO file.
        out: The run's folder, which is passed over should it lie among the images.
        settings: The task and its settings.
    """
    with reading(data):
        if not data.exists():
            raise SlidewiseError(f"{data} does not exist.")
        is_folder = data.is_dir()
    if isinstance(settings, Detect) and not is_folder and data.suffix.lower() == ".json":
        folders = [data.absolute().parent, data.absolute().parent.parent]
        root = next((each for each in folders if os.path.isdir(each / IMAGES)), folders[0])  # noqa: PTH112
        return _with_boxes(root, _images_in(root, out), [data], settings)
    if not is_folder:
        raise SlidewiseError(f"{data} is not a folder of images.")
    if isinstance(settings, Classify):
        return _patches_in(data, out)
    sources = _images_in(data, out)
    if isinstance(settings, Detect):
        files = [user_path(settings.annotations)] if settings.annotations else _coco_files(data)
        if files:
            return _with_boxes(data, sources, files, settings)
        if not any(_id_without(source, MASKS) for source in sources):
            raise SlidewiseError(f"{data} holds neither COCO JSON nor masks/. Name the JSON file with --annotations.")
    if settings.map or settings.drop:
        raise SlidewiseError("Masks have no named classes for --map or --drop. Choose their values with --foreground.")
    return _with_masks(data, sources, "object" if isinstance(settings, Detect) else "foreground")


def _patches_in(root: Path, out: Path) -> Found:
    """A patch's class is its folder, as for `embed`."""
    sources = collect(root, "patches", skip=[out]).sources
    names = [name for source in sources for name in source.patches]
    if not names:
        raise SlidewiseError(f"{root} holds no patch images. `finetune classify` takes a folder for each class.")
    found = Found([Example(Source(name, root / name), split_of(name), label=class_of(name)) for name in names], ())
    others = [source.id for source in sources if not source.patches]
    if others:
        found.warnings.append(f"Left out, as they are no patch images: {some(others)}.")
    return found


def _images_in(root: Path, out: Path) -> list[Source]:
    sources = collect(root, "slides", skip=[out]).sources
    for source in sources:
        if source.problem:
            raise SlidewiseError(f"{source.path} cannot be used: {source.problem}.")
    return sources


def _id_without(source: Source, folder: str) -> str | None:
    """Its id without `folder`, or None if it lies in no such folder. `train/images/a` gives `train/a`."""
    *folders, name = source.id.split("/")
    rest = [each for each in folders if each.lower() != folder]
    return "/".join([*rest, name]) if len(rest) < len(folders) else None


def _with_masks(root: Path, sources: list[Source], class_name: str) -> Found:
    named = [(_id_without(source, IMAGES), source) for source in sources]
    images = {name: source for name, source in named if name}
    masks = defaultdict(list)
    for source in sources:
        name = _id_without(source, MASKS)
        if name:
            masks[name if name in images else MASK_ENDING.sub("", name)].append(source.path)
    if not images.keys() & masks.keys():
        raise SlidewiseError(
            f"{root} must hold {IMAGES}/ and {MASKS}/, where a mask has its image's name. "
            f"Images: {some(images) or 'none'}. Masks: {some(masks) or 'none'}."
        )
    found = Found([], (class_name,))
    for name, source in images.items():
        own = masks.get(name, [])
        if len(own) > 1:
            raise SlidewiseError(f"The image {name} has several masks: {some(own)}.")
        if own:
            found.examples.append(Example(replace(source, id=name), split_of(name), mask=own[0]))
    for left, what in ((images.keys() - masks, "Images without a mask"), (masks.keys() - images, "Masks of no image")):
        if left:
            found.warnings.append(f"{what} are left out ({len(left):,}): {some(sorted(left))}.")
    return found


def _coco_files(root: Path) -> list[Path]:
    """In the folder or one below it, as in databases/, annotations/ or train/."""
    with reading(root):
        files = sorted(path for pattern in ("[!.]*.json", "[!.]*/[!.]*.json") for path in root.glob(pattern))
        return [path for path in files if not os.path.isdir(path) and _mentions_boxes(path)]  # noqa: PTH112


def _mentions_boxes(path: Path) -> bool:
    with path.open("rb") as file:
        return any(b"bbox" in block.replace(b"\0", b"") for block in iter(lambda: file.read(1 << 24), b""))


def _read_boxes(files: list[Path], settings: Detect, found: Found) -> list[Listed]:
    """The images of the COCO files, with their categories after `--map`. It sets the classes of `found`."""
    classes = ClassMap(settings)
    listed = []
    for path in files:
        images, form = read_coco(path, settings.boxes)
        listed += [replace(image, categories=list(map(classes.rename, image.categories))) for image in images]
        found.notes.append(f"The boxes of {path.name} are read as {FORMS[form]}.")
    classes.check_all_met()
    counts = Counter(name for image in listed for name in image.categories)
    found.classes = choose_classes(sorted(name for name in counts if not classes.is_dropped(name)), settings.categories)
    others = [f"{name} ({count:,})" for name, count in counts.items() if name not in found.classes]
    if others:
        found.notes.append(f"These boxes count as background: {some(others)}.")
    return listed


def _with_boxes(root: Path, sources: list[Source], files: list[Path], settings: Detect) -> Found:
    found = Found([], ())
    by_id = {source.id: source for source in sources if not _id_without(source, MASKS)}
    names = Names(by_id)
    taken = set()
    absent = []
    empty = []
    for image in _read_boxes(files, settings, found):
        beside = f"{image.file.parent.name}/{without_suffix(image.name)}"
        key = beside if beside in by_id else names.find(image.name, str(image.file), is_path=True)
        if key is None:
            absent.append(image.name)
        elif key in taken:
            raise SlidewiseError(f"{key} is listed twice in {some(files)}. Name one file with --annotations.")
        elif not image.categories and not settings.keep_empty:
            empty.append(key)
        else:
            taken.add(key)
            codes = [found.classes.index(name) if name in found.classes else -1 for name in image.categories]
            boxes = Boxes(image.boxes, np.array(codes, int), np.ones(len(codes)))
            split = split_of(image.file.stem.removeprefix("instances_")) if len(files) > 1 else None
            found.examples.append(Example(by_id[key], split or split_of(key), boxes=boxes, size=image.size))
    if not found.examples:
        raise SlidewiseError(f"No annotated image of {some(files)} is in {root}. Not found: {some(absent) or 'none'}.")
    if absent:
        found.warnings.append(f"{len(absent):,} listed images are not in {root}, and are left out: {some(absent)}.")
    if empty:
        found.warnings.append(
            f"{len(empty):,} images have no box at all, and are left out as unlabelled: {some(empty)}. "
            "--keep-empty takes them for images without any object."
        )
    return found
