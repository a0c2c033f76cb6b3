"""Every default of slide classification, stated once for the library and the command line alike."""

from dataclasses import dataclass
from typing import Literal

from slidewise.engine.core.settings import make_plain
from slidewise.engine.core.validation import check_choice, check_range

ModelName = Literal["clam-sb", "clam-mb", "abmil", "dsmil", "transmil", "mean"]
BagKind = Literal["slide", "patient"]

HEATMAPS = 6  # in the report, for each encoder
MAX_HEATMAPS = 100


@dataclass(frozen=True)
class Mil:
    model: ModelName = "clam-sb"
    bag: BagKind = "slide"  # patient: all of a patient's slides are one bag
    folds: int = 5
    held_out: float = 0.1  # the share of each fold's training bags that decides when to stop
    epochs: int = 200  # at most
    min_epochs: int = 50  # before it may stop early
    patience: int = 20  # epochs without a lower validation loss
    lr: float | None = None  # None: the model's published one
    weight_decay: float = 1e-5
    subtyping: bool | None = None  # CLAM: the classes exclude each other within a slide. None: with three or more
    standardise: bool = True  # each feature, on the fold's training bags
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("model", self.model, ModelName)
        check_choice("bag", self.bag, BagKind)
        check_range("folds", self.folds, 2, 50)
        check_range("held_out", self.held_out, 0.01, 0.5)
        check_range("epochs", self.epochs, 1, 100_000)
        check_range("min_epochs", self.min_epochs, 0, 100_000)
        check_range("patience", self.patience, 1, 100_000)
        check_range("lr", self.lr, 1e-8, 1)
        check_range("weight_decay", self.weight_decay, 0, 1)
        check_range("seed", self.seed, 0, 2**31)
        make_plain(self, folds=int, epochs=int, min_epochs=int, patience=int, seed=int)
        make_plain(self, held_out=float, lr=float, weight_decay=float, subtyping=bool, standardise=bool)
