"""Measure the encoder on plain tiles as a run goes, and say at its end whether training helped."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from slidewise.engine.core.text import some
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.training.data.corpus import Corpus
from slidewise.engine.training.data.labels import TileLabels, labels_of
from slidewise.engine.training.data.plain_sample import PlainSample
from slidewise.engine.training.fast import accelerate
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs.quality import effective_rank, neighbour_hits, noise_margin
from slidewise.engine.training.runs.report import NOT_MEASURED, LogEntry, Verdict
from slidewise.engine.training.runs.trainer import Trainer

# Tiles measured for each tile trained on. Training on one takes about six times as long as measuring one.
MEASURED_SHARE = 0.15
USUAL_MEASUREMENTS = 4  # the sample shrinks until a run can afford so many, the one before training included
MOST_MEASUREMENTS = 20  # during a run
FEWEST_TILES = 128
MOST_TILES = 2048
FEWEST_GROUPS = 10  # for a verdict

NO_LABELS = (
    "The run cannot tell whether it helped. For that it needs two classes or more, from folders of patches or a "
    "manifest's label column, each from more than one slide or patient. Compare the snapshots with `slidewise probe`."
)


class Measurement(NamedTuple):
    """Of one network on the sample."""

    rank: float
    hits: np.ndarray | None  # for each labelled tile, whether its nearest neighbour has its class


def sample_size(schedule: Schedule) -> int:
    """How many plain tiles a run keeps."""
    affordable = int(MEASURED_SHARE * schedule.steps * schedule.training.batch / USUAL_MEASUREMENTS)
    return min(max(affordable, FEWEST_TILES), MOST_TILES, schedule.tiles)


def measurement_count(schedule: Schedule, processes: int) -> int:
    """How often a run is measured once it has begun. One process does it, while the others wait."""
    affordable = int(MEASURED_SHARE * schedule.steps * schedule.training.batch / processes / sample_size(schedule))
    return min(max(affordable - 1, 1), MOST_MEASUREMENTS)


class Watch:
    """Compares the run's encoder with the one that it started from. It draws no random number, and changes no weight.

    Args:
        trainer: Holds the encoder that is being trained.
        start: The encoder before training. It is measured at once, also when a run resumes.
        corpus: The tiles that are trained on.
    """

    def __init__(self, trainer: Trainer, start: Encoder, corpus: Corpus) -> None:
        self.trainer = trainer
        self.size = start.size
        self.sample = PlainSample.read(corpus, sample_size(trainer.schedule), start, trainer.device)
        self.labels = labels_of(corpus, self.sample.ids)
        self._before = self._measure(start.module)

    @property
    def before(self) -> LogEntry:
        """The starting encoder's `rank` and `knn`."""
        return _as_logged(self._before)

    def measure(self) -> LogEntry:
        """The values that the log gains now. There are none if the features are not finite."""
        now = self._measure(self.trainer.method.encoder)
        if now is None or self._before is None:
            return {}
        entry = _as_logged(now) | {f"{key}_before": value for key, value in self.before.items()}
        if self.labels and self._before.hits is not None and now.hits is not None:
            entry["knn_margin"] = noise_margin(self._before.hits, now.hits, self.labels.groups)
        return entry

    def verdict(self, last: LogEntry) -> Verdict:
        """What the last entry of the log says of the whole run."""
        if "rank" not in last:
            return NOT_MEASURED
        rank = f"The features' effective rank went from {last['rank_before']:.3g} to {last['rank']:.3g}."
        if self.labels is None:
            return Verdict(None, f"{NO_LABELS} {rank}")
        change = last["knn"] - last["knn_before"]
        helped = None
        if self.labels.groups.max() + 1 < FEWEST_GROUPS:
            opening = f"The run cannot tell whether it helped from fewer than {FEWEST_GROUPS} patients or slides."
        elif abs(change) <= last["knn_margin"]:
            opening = "The run cannot tell whether it helped: the change is within the noise."
        elif change > 0 and self.labels.kinds["tile"]:
            opening = "The run cannot tell whether it helped: the accuracy also rises if it learns to know the slides."
        else:
            helped = change > 0
            opening = "Training helped." if helped else "Training made the encoder WORSE."
        accuracy = (
            f"Nearest-neighbour accuracy went from {last['knn_before']:.3f} to {last['knn']:.3f} "
            f"({change:+.3f} ± {last['knn_margin']:.3f}), on {len(self.labels.rows):,} training tiles at "
            f"{self.size} px, of the classes {some(self.labels.classes)}."
        )
        return Verdict(helped, " ".join([opening, accuracy, _whose_neighbours(self.labels), rank]))

    @torch.no_grad()
    def _measure(self, encoder: nn.Module) -> Measurement | None:
        if not len(self.sample):
            return None
        device, dtype = self.trainer.device, self.trainer.dtype
        network = copy.deepcopy(encoder).to(device).eval()  # a copy, whose layers' modes and caches may change
        accelerate(network)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            features = torch.cat([network(images).float() for images in self.sample.batches()]).cpu()
        if not features.isfinite().all():
            return None
        labels = self.labels
        hits = neighbour_hits(features[labels.rows], labels.labels, labels.groups) if labels else None
        return Measurement(effective_rank(features), hits)


def _as_logged(measurement: Measurement | None) -> LogEntry:
    if measurement is None:
        return {}
    rank, hits = measurement
    return {"rank": rank} if hits is None else {"rank": rank, "knn": float(hits.mean())}


def _whose_neighbours(labels: TileLabels) -> str:
    def tiles(count: int) -> str:
        return "these tiles" if count == len(labels.rows) else f"{count:,} of these tiles"

    unplaced, of_no_patient = labels.kinds["tile"], labels.kinds["slide"]
    if unplaced:
        return (
            f"The slides of {tiles(unplaced)} are not known, so a neighbour may be from a tile's own slide. That "
            "can mislead either way, and if those classes are slides the accuracy means nothing. Confirm the result "
            "on held-out patients with `slidewise probe`."
        )
    if of_no_patient:
        return f"No neighbour is from a tile's own slide, but the patients of {tiles(of_no_patient)} are not known."
    return "No neighbour is from a tile's own patient."
