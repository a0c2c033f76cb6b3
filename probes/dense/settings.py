"""The settings of fine-tuning, for Python, a study's file and the command line alike."""

import re
from pathlib import Path
from typing import Any, ClassVar, Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import LABELS, MICROSCOPE_MPP, SPEED, SPLIT, TRAINING, Device
from slidewise.engine.core.tables import DataFrame
from slidewise.engine.core.validation import setting, settings_class
from slidewise.probes.cohort.settings import TableOptions

TaskName = Literal["classify", "detect", "segment"]
BoxForm = Literal["auto", "corners", "coco"]

STRIDE = 32  # of a feature pyramid's coarsest level
RADIUS_UM = 7.5  # MIDOG's
MIN_MPP, MAX_MPP = MICROSCOPE_MPP
SCALE = "Scale"
SCORING = "Scoring"


def _batch(default: int) -> Any:
    """Batch normalisation needs at least two."""
    return setting(default, "Number of crops or patches in each step.", low=2, high=4096, panel=TRAINING)


@settings_class
class Tuning(TableOptions):
    """The settings that the three tasks share."""

    name: ClassVar[TaskName]

    steps: int = setting(2000, "Number of training steps, each on one batch.", low=1, high=10**8, panel=TRAINING)
    batch: int = _batch(8)
    lr: float = setting(1e-3, "Peak learning rate of the new layers.", low=1e-8, high=1, panel=TRAINING)
    encoder_lr: float = setting(2e-4, "Peak learning rate of the encoder.", low=0, high=1, panel=TRAINING)
    weight_decay: float = setting(0.05, "Weight decay of the optimiser.", low=0, high=1, panel=TRAINING)
    validations: int = setting(
        8,
        "How many times the validation images are scored during training. The best weights are kept.",
        low=1,
        high=10_000,
        panel=TRAINING,
    )
    seed: int = setting(0, "Seed of every random choice.", low=0, high=2**31)

    labels: tuple[str | Path | DataFrame, ...] = setting(
        (),
        "A table that gives the images a patient_id, split, mpp or label. Repeat it to join several.",
        panel=LABELS,
        metavar="TABLE",
    )
    split_file: str | Path | None = setting(None, "A split file in CLAM's form.", panel=SPLIT, metavar="FILE")
    test: tuple[str, ...] = setting(
        (), "A pattern such as 'case1*' for the names of the test images. Repeatable.", panel=SPLIT, metavar="PATTERN"
    )
    val: tuple[str, ...] = setting(
        (),
        "A pattern such as 'case2*' for the names of the validation images. Repeatable.",
        panel=SPLIT,
        metavar="PATTERN",
    )
    group: str | None = setting(
        None,
        r"A regular expression such as '(case\d+)' that finds the patient or source image in an image's name.",
        panel=SPLIT,
        metavar="REGEX",
    )
    held_out: float = setting(
        0.2,
        "Share of the images that is held out for testing, and again for validation, where no split supplies them.",
        low=0.01,
        high=0.5,
        panel=SPLIT,
    )
    slide_mpp: float | None = setting(
        None, "Microns per pixel of images that state no believable scale.", low=MIN_MPP, high=MAX_MPP, panel=SCALE
    )

    examples: int = setting(8, "Number of test images pictured in the report. 0 keeps tissue out.", low=0, high=50)
    device: Device = setting("auto", "Device to train on. auto takes a GPU if there is one.", panel=SPEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group and self.patient_pattern:
            raise SlidewiseError("Give group or patient_pattern, not both.")
        try:
            re.compile(self.group or "")
        except re.error as error:
            raise SlidewiseError(f"group is not a regular expression: {error}.") from error


@settings_class
class Classify(Tuning):
    """Fine-tuning a patch classifier."""

    name: ClassVar[TaskName] = "classify"

    batch: int = _batch(32)


@settings_class
class CropTuning(Tuning):
    """The settings that detection and segmentation share. Both train on random crops."""

    mpp: float | None = setting(
        None,
        "Microns per pixel at which the model works.",
        low=MIN_MPP,
        high=MAX_MPP,
        panel=SCALE,
        default_text="the median of the training images",
    )
    crop: int = setting(
        256,
        f"Side of a training crop, in pixels at the model's scale. It must be a multiple of {STRIDE}.",
        low=2 * STRIDE,
        high=2048,
        panel=TRAINING,
    )
    foreground: tuple[str | int, ...] = setting(
        (),
        "A value in the masks, or a colour as #rrggbb, that counts as foreground. Repeatable.",
        panel=LABELS,
        metavar="VALUE",
        default_text="all but zero",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop % STRIDE:
            raise SlidewiseError(f"crop must be a multiple of {STRIDE}, not {self.crop}.")
        texts = tuple(map(str, self.foreground))
        object.__setattr__(self, "foreground", texts)
        for text in texts:
            if not re.fullmatch(r"[0-9]{1,9}|#[0-9a-fA-F]{6}", text):
                raise SlidewiseError(f"foreground must be a mask's value or a colour such as #ff0000, not {text!r}.")

    @property
    def foreground_texts(self) -> tuple[str, ...]:
        """`foreground`, whose numbers have been turned into text."""
        return tuple(map(str, self.foreground))


@settings_class
class Segment(CropTuning):
    """Fine-tuning a U-Net that tells foreground from background."""

    name: ClassVar[TaskName] = "segment"


@settings_class
class Detect(CropTuning):
    """Fine-tuning a Faster R-CNN that finds objects."""

    name: ClassVar[TaskName] = "detect"

    annotations: str | Path | None = setting(
        None, "A COCO file of boxes, where it is not in the folder of images.", panel=LABELS, metavar="FILE"
    )
    boxes: BoxForm = setting(
        "auto",
        "How the boxes are written: corners is x1, y1, x2, y2, as in MIDOG; coco is x, y, width, height.",
        panel=LABELS,
    )
    categories: tuple[str, ...] = setting(
        (),
        "The name of a category to detect. Repeatable.",
        flags="--category",
        panel=LABELS,
        metavar="NAME",
        default_text="all but the look-alikes of mitoses",
    )
    keep_empty: bool = setting(
        False, "Treat images without any box as having no object, instead of leaving them out.", panel=LABELS
    )
    radius_um: float = setting(
        RADIUS_UM,
        "A detection is right if its centre is within this many microns of a true object's.",
        low=0.01,
        high=1000,
        panel=SCORING,
    )
    radius_px: float | None = setting(
        None,
        "A detection is right if its centre is within this many of the image's pixels. It replaces --radius-um.",
        low=0.1,
        high=2000,
        panel=SCORING,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius_px is not None and self.radius_um != RADIUS_UM:
            raise SlidewiseError("Give radius_um or radius_px, not both.")


SETTINGS: dict[str, type[Tuning]] = {kind.name: kind for kind in (Classify, Detect, Segment)}
