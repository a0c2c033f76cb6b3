"""The settings of slide classification, for Python, a study's file and the command line alike."""

from typing import Literal, get_args

from slidewise.engine.core.settings import LABELS, SPLIT, TRAINING
from slidewise.engine.core.validation import setting, settings_class

ModelName = Literal["clam-sb", "clam-mb", "abmil", "dsmil", "transmil", "mean"]
BagKind = Literal["slide", "patient"]

HEATMAPS = 6  # in the report, for each encoder
MAX_HEATMAPS = 100


@settings_class
class Mil:
    """Multiple-instance learning (MIL): which model is trained, how, and on which folds."""

    model: ModelName = setting("clam-sb", f"MIL model to train: {', '.join(get_args(ModelName))}.", metavar="NAME")
    bag: BagKind = setting("slide", "What gets one prediction: a slide, or all slides of a patient.", panel=LABELS)
    folds: int = setting(
        5, "Number of cross-validation folds. A patient's slides stay in one fold.", low=2, high=50, panel=SPLIT
    )
    held_out: float = setting(
        0.1,
        "Share of each fold's training bags that is held out for validation, which decides when to stop.",
        low=0.01,
        high=0.5,
        panel=SPLIT,
    )
    epochs: int = setting(200, "Greatest number of epochs.", low=1, high=100_000, panel=TRAINING)
    min_epochs: int = setting(
        50, "Number of epochs before training may stop early.", low=0, high=100_000, panel=TRAINING
    )
    patience: int = setting(
        20, "Stop after this many epochs without a lower validation loss.", low=1, high=100_000, panel=TRAINING
    )
    lr: float | None = setting(
        None, "Learning rate.", low=1e-8, high=1, panel=TRAINING, default_text="the model's published one"
    )
    weight_decay: float = setting(1e-5, "Weight decay of the optimiser.", low=0, high=1, panel=TRAINING)
    subtyping: bool | None = setting(
        None,
        "Use CLAM's subtyping loss, which assumes that a slide holds tissue of one class only.",
        panel=TRAINING,
        default_text="with three classes or more",
    )
    standardise: bool = setting(
        True, "Standardise each feature with the mean and SD of the fold's training bags.", panel=TRAINING
    )
    seed: int = setting(0, "Seed of every random choice.", low=0, high=2**31)
