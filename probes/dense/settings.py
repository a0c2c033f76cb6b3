"""Every default of fine-tuning, stated once for the library and the command line alike."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import MICROSCOPE_MPP, Device, make_plain
from slidewise.engine.core.validation import check_choice, check_range

TaskName = Literal["classify", "detect", "segment"]
BoxForm = Literal["auto", "corners", "coco"]

STRIDE = 32  # of a pyramid's coarsest level
RADIUS_UM = 7.5  # MIDOG's


def _texts(settings: object, *names: str) -> None:
    """A lone value stands for a list of one."""
    for name in names:
        given = getattr(settings, name) or ()
        object.__setattr__(settings, name, tuple(map(str, given if isinstance(given, list | tuple) else [given])))


@dataclass(frozen=True)
class Tuning:
    """What the three tasks share."""

    name: ClassVar[TaskName]

    steps: int = 2000
    batch: int = 8
    lr: float = 1e-3  # the peak, for the new layers
    encoder_lr: float = 2e-4
    weight_decay: float = 0.05
    validations: int = 8  # evenly spaced; the best one's weights are kept
    seed: int = 0

    labels: tuple[str | Path, ...] = ()  # tables that give images a patient, a split, a scale or a class
    split_file: str | Path | None = None
    test: tuple[str, ...] = ()  # shell patterns of names
    val: tuple[str, ...] = ()
    group: str | None = None  # a regular expression that finds the patient, or the source image, in a name
    held_out: float = 0.2  # the share drawn for a part that nothing supplies
    slide_mpp: float | None = None  # of images that state no scale

    examples: int = 8  # test images pictured in the report
    device: Device = "auto"

    def __post_init__(self) -> None:
        check_range("steps", self.steps, 1, 10**8)
        check_range("batch", self.batch, 2, 4096)  # batch normalisation needs two
        check_range("lr", self.lr, 1e-8, 1)
        check_range("encoder_lr", self.encoder_lr, 0, 1)
        check_range("weight_decay", self.weight_decay, 0, 1)
        check_range("validations", self.validations, 1, 10_000)
        check_range("seed", self.seed, 0, 2**31)
        check_range("held_out", self.held_out, 0.01, 0.5)
        check_range("slide_mpp", self.slide_mpp, *MICROSCOPE_MPP)
        check_range("examples", self.examples, 0, 50)
        check_choice("device", self.device, Device)
        make_plain(self, steps=int, batch=int, validations=int, seed=int, examples=int)
        make_plain(self, lr=float, encoder_lr=float, weight_decay=float, held_out=float, slide_mpp=float)
        _texts(self, "labels", "test", "val")
        try:
            re.compile(self.group or "")
        except re.error as error:
            raise SlidewiseError(f"group is not a regular expression: {error}.") from error


@dataclass(frozen=True)
class Classify(Tuning):
    name: ClassVar[TaskName] = "classify"
    batch: int = 32
    label_column: str | None = None


@dataclass(frozen=True)
class Dense(Tuning):
    """What detection and segmentation share."""

    mpp: float | None = None  # the scale the model works at; None: the median of the training images'
    crop: int = 256
    foreground: tuple[str, ...] = ()  # mask values, or colours as #rrggbb; none: all but zero and black

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("mpp", self.mpp, *MICROSCOPE_MPP)
        check_range("crop", self.crop, 2 * STRIDE, 2048)
        make_plain(self, mpp=float, crop=int)
        if self.crop % STRIDE:
            raise SlidewiseError(f"crop must be a multiple of {STRIDE}, not {self.crop}.")
        if isinstance(self.foreground, int):
            object.__setattr__(self, "foreground", [self.foreground])
        _texts(self, "foreground")
        if wrong := [text for text in self.foreground if not re.fullmatch(r"[0-9]{1,9}|#[0-9a-fA-F]{6}", text)]:
            raise SlidewiseError(f"foreground must be a mask's value or a colour such as #ff0000, not {wrong[0]!r}.")


@dataclass(frozen=True)
class Segment(Dense):
    name: ClassVar[TaskName] = "segment"


@dataclass(frozen=True)
class Detect(Dense):
    name: ClassVar[TaskName] = "detect"
    annotations: str | Path | None = None  # a COCO file, where it is not found among the images
    boxes: BoxForm = "auto"
    categories: tuple[str, ...] = ()  # by name; none: all but the look-alikes of mitoses
    keep_empty: bool = False  # images without any annotation, which may be unlabelled rather than empty
    radius_um: float = RADIUS_UM
    radius_px: float | None = None  # in its place, in each image's own pixels

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("boxes", self.boxes, BoxForm)
        check_range("radius_um", self.radius_um, 0.01, 1000)
        check_range("radius_px", self.radius_px, 0.1, 2000)
        make_plain(self, radius_um=float, radius_px=float, keep_empty=bool)
        _texts(self, "categories")
        if self.radius_px is not None and self.radius_um != RADIUS_UM:
            raise SlidewiseError("Give radius_um or radius_px, not both.")


SETTINGS: dict[str, type[Tuning]] = {kind.name: kind for kind in (Classify, Detect, Segment)}
