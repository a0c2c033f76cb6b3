"""How tables are read and how a cohort is split."""

from dataclasses import dataclass
from typing import Literal

from slidewise.engine.core.validation import check_choice, check_range

SplitChoice = Literal["auto", "patient", "slide", "random"]
ScoredPart = Literal["test", "val"]

MIN_COVER = 0.5  # the share of a tile that an annotated class must cover


@dataclass(frozen=True)
class Protocol:
    """Which rows train, and which are scored."""

    split: SplitChoice = "auto"  # auto: a supplied split; else by patient, else by slide, else at random
    score_on: ScoredPart = "test"  # of a supplied split
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("split", self.split, SplitChoice)
        check_choice("score_on", self.score_on, ScoredPart)
        check_range("seed", self.seed, 0, 2**31)
