"""How `predict` reads new inputs and their labels. Everything else is decided by the model."""

from pathlib import Path

from slidewise.engine.core.settings import LABELS, MICROSCOPE_MPP, TILES, InputKind
from slidewise.engine.core.validation import setting, settings_class
from slidewise.probes.cohort.settings import TableOptions

MIN_MPP, MAX_MPP = MICROSCOPE_MPP


@settings_class
class Reading:
    """How `predict` reads new slides and images."""

    slide_mpp: float | None = setting(
        None, "Microns per pixel of slides that state no believable scale.", low=MIN_MPP, high=MAX_MPP
    )
    kind: InputKind = setting("auto", "Whether small plain images are slides or patches.", flags="--as")
    masks: str | Path | None = setting(
        None, "A folder of your own tissue masks, named by slide id.", panel=TILES, metavar="DIR"
    )
    regions: str | Path | None = setting(
        None,
        "A folder of annotations, named by slide id. Only the tissue inside their regions is used.",
        panel=TILES,
        metavar="DIR",
    )
    region_classes: tuple[str, ...] = setting(
        (),
        "Use only the regions of this class in --regions. Repeat it for several classes.",
        flags="--region-class",
        panel=TILES,
        metavar="NAME",
        default_text="all",
    )
    mpp: float | None = setting(
        None,
        "Microns per pixel of the images that the model was trained on, where the model does not know it.",
        low=MIN_MPP,
        high=MAX_MPP,
        panel=TILES,
    )
    tile: int | None = setting(
        None,
        "Side in pixels of the patches that the model was trained on, where the model does not know it.",
        low=16,
        high=4096,
        panel=TILES,
    )
    weights: str | Path | None = setting(None, "The encoder's weights file, if it has moved.", metavar="FILE")
    overwrite: bool = setting(False, "Redo slides whose file, mask or scale has changed.")


@settings_class
class Scoring(TableOptions):
    """How `predict` reads the tables that it scores a model against. The columns default to the model's own."""

    label_column: str | None = setting(
        None,
        "The column that holds the classes or the values. With none, the tables give only the patients.",
        panel=LABELS,
        metavar="NAME",
        default_text="as in training",
    )
    time_column: str | None = setting(
        None,
        "For survival, the column with the time until the event or the last follow-up.",
        panel=LABELS,
        metavar="NAME",
        default_text="as in training",
    )
    event_column: str | None = setting(
        None,
        "For survival, the column that says whether the event was seen (1) or the time is censored (0).",
        panel=LABELS,
        metavar="NAME",
        default_text="as in training",
    )
    new_patients: bool = setting(
        False,
        "These patients are other people than those of training, even where an id is the same.",
        panel=LABELS,
    )
