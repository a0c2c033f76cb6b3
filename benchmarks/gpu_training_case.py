"""The sizes at which `gpu_training` works."""

from dataclasses import dataclass

from benchmarks.embedding import CTRANSPATH, RESNET
from benchmarks.gpu_case import Case

TIMED = {"simclr": RESNET, "swav": RESNET, "srcl": CTRANSPATH}
TRAINING_KIND = "20x jpeg-ycbcr"  # as the baseline's patch files are encoded


@dataclass(frozen=True)
class TrainingSizes:
    batch: int
    view_px: int
    steps: int  # that are timed, after as many to warm up
    slide_tiles: int  # the room on each slide
    sweep: tuple[int, int]  # rows and width
    database: int  # rows
    bags: tuple[int, int]  # and tiles in each


FULL = TrainingSizes(256, 224, 25, 8000, (19_456, 2048), 1_000_000, (500, 10_000))
REHEARSAL = TrainingSizes(8, 32, 3, 100, (600, 32), 1000, (30, 20))


def sizes_of(case: Case) -> TrainingSizes:
    return REHEARSAL if case.rehearse else FULL
