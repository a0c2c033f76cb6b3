"""How `predict` reads new inputs. All else is the model's own."""

from dataclasses import dataclass
from pathlib import Path

from slidewise.engine.core.settings import MICROSCOPE_MPP, InputKind
from slidewise.engine.core.validation import check_choice, check_range


@dataclass(frozen=True)
class Reading:
    slide_mpp: float | None = None  # of slides that state no believable scale
    kind: InputKind = "auto"
    masks: str | Path | None = None  # a folder of the user's own tissue masks
    mpp: float | None = None  # of the images that the model was fitted on, where it does not know that
    tile: int | None = None  # their side, likewise
    weights: str | Path | None = None  # where the encoder's weights file is now
    overwrite: bool = False  # embed slides again whose file, mask or scale has changed

    def __post_init__(self) -> None:
        check_range("slide_mpp", self.slide_mpp, *MICROSCOPE_MPP)
        check_choice("kind", self.kind, InputKind)
        check_range("mpp", self.mpp, *MICROSCOPE_MPP)
        check_range("tile", self.tile, 16, 4096)
