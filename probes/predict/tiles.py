"""A saved linear probe or MIL model, applied to stored features."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from slidewise.engine.errors import SlidewiseError
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import Store, settings_difference
from slidewise.probes.dataset import BLOCK_ROWS
from slidewise.probes.logistic import LinearModel, logits
from slidewise.probes.saved import FittedOn, SavedModel, load_model

# What decides a tile's features. Overlap, the tissue rule and the stored precision only decide which are kept, and how.
ENCODER_KEYS = ("architecture", "weights_hash", "input_size", "interpolation", "mean", "std", "icc")
SCALE_KEYS = ("mpp", "tile")


@dataclass(frozen=True)
class Scored:
    tiles: np.ndarray  # (N, columns) float32, a row for each row of the slide's features
    slide: np.ndarray | None  # (classes,) probabilities, from a MIL model


class TileModel:
    """`task` is "linear" or "mil". `columns` names the columns of `score`."""

    def __init__(self, saved: SavedModel, device: torch.device | None = None) -> None:
        if saved.task not in ("linear", "mil") or saved.fitted_on is None:
            raise SlidewiseError(f"This is a model of `finetune {saved.task}`, which reads pixels and not a store.")
        self.saved, self.fitted_on, self.device = saved, saved.fitted_on, device or torch.device("cpu")
        self.task, self.classes, self.encoder = saved.task, saved.classes, saved.encoder
        self.columns: tuple[str, ...] = self.classes

    @classmethod
    def load(cls, run: str | Path, encoder: str | None = None, device: torch.device | None = None) -> Self:
        """From the --out of `probe linear` or `mil`, or from one model's file."""
        return cls(load_model(run, encoder), device)

    def check(self, store: Store) -> str:
        """The folder of `store` with the features that it was fitted on. Refuses another encoder or scale."""
        problems = []
        for encoder in sorted(store.encoders or [store.choose_encoder(None)], key=lambda name: name != self.encoder):
            if slide := next(store.slides(encoder), None):
                if not (difference := self._difference(slide)):
                    return encoder
                problems.append(f"In its {encoder}, {difference}.")
        raise SlidewiseError(
            " ".join([f"{store.root} lacks the features that the model was fitted on ({self.encoder}).", *problems])
        )

    def score(self, slide: SlideFeatures) -> np.ndarray:
        """(N, columns) float32: a probe's class probabilities, or attention, whose every column sums to 1."""
        return self.apply(slide).tiles

    def apply(self, slide: SlideFeatures) -> Scored:
        if difference := self._difference(slide):
            raise SlidewiseError(f"{slide.path} is not what the model was fitted on: {difference}.")
        tensors = {name: tensor.to(self.device) for name, tensor in self.saved.tensors.items()}
        model, rows = LinearModel(**tensors, converged=True, iterations=0), slide.features
        found = np.empty((len(rows), len(self.classes)), np.float32)
        for start in range(0, len(rows), BLOCK_ROWS):
            block = torch.tensor(rows[start : start + BLOCK_ROWS], device=self.device).float()
            found[start : start + BLOCK_ROWS] = logits([model], block)[0].softmax(1).cpu()
        return Scored(found, None)

    def _difference(self, slide: SlideFeatures) -> str:
        given = FittedOn.of(slide)
        keys = ENCODER_KEYS + (() if given.patches or self.fitted_on.patches else SCALE_KEYS)

        def deciding(settings: dict[str, Any]) -> dict[str, Any]:
            return {key: settings.get(key) for key in keys}

        return settings_difference(deciding(given.settings), deciding(self.fitted_on.settings))
