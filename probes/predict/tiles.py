"""A saved linear probe or MIL model, applied to stored features."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.settings import UNKNOWN_WEIGHTS
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import Store, names_below
from slidewise.kernels.arrays import NUMPY, ArrayDevice, on_device, on_host
from slidewise.probes.cohort.dataset import FittedOn
from slidewise.probes.cohort.targets import Target
from slidewise.probes.mil.bags import Bag, Piece
from slidewise.probes.mil.cutoffs import called, mean_shares, risk_group
from slidewise.probes.scoring.saved import SavedModel, load_model
from slidewise.probes.solvers.linear_model import LinearModel, probabilities

# What decides a tile's features. The other settings only decide which tiles there are, and how they are stored.
NETWORK_KEYS = ("architecture", "weights_hash", "input_size", "interpolation", "mean", "std")
ENCODER_KEYS = (*NETWORK_KEYS, "icc", "precision")
SCALE_KEYS = ("mpp", "tile")
TILING_KEYS = ("overlap", "min_tissue", "tissue", "regions")


@dataclass(frozen=True)
class BagScores:
    """What a model says about one bag."""

    tiles: np.ndarray  # (N, columns) float32, a row for each row of the bag
    bag: np.ndarray | None  # from a MIL model: (classes,) probabilities, or the (1,) value or risk


def difference(given: dict, fitted: dict, keys: tuple[str, ...]) -> str:
    """How the `given` settings differ from the model's in these keys. Empty where they are the same."""

    def shown(settings: dict, key: str) -> str:
        return str(settings.get(key, "the default"))[: 8 if key == "weights_hash" else None]

    differing = [key for key in keys if given.get(key) != fitted.get(key)]
    return "; ".join(f"{key} is {shown(given, key)}, and the model's is {shown(fitted, key)}" for key in differing)


class TileModel:
    """A linear probe or a MIL model, ready to score stored features.

    `task` is "linear" or "mil". `columns` names the columns of `score`: the classes, or just "attention".
    `target` says whether a bag's answer is a class, a value or survival, and `target_name` names its columns.

    Args:
        saved: The model, from `load_model`.
        device: Where it runs. By default on the CPU, where a linear probe needs no torch.
        network: The user's own class, or `py:MODULE:CLASS`, if the model was trained with one.
    """

    def __init__(self, saved: SavedModel, device: ArrayDevice = NUMPY, network: str | type | None = None) -> None:
        if saved.task not in ("linear", "mil") or saved.fitted_on is None:
            raise SlidewiseError(f"This is a model of `finetune {saved.task}`, which reads pixels and not a store.")
        self.fitted_on = saved.fitted_on
        self.task = saved.task
        self.classes = saved.classes
        self.encoder = saved.encoder
        self.seen = frozenset(saved.details.get("seen", ()))  # the fingerprints of the slides that it learnt from
        self.columns = self.classes
        self.table_target = Target()
        self.target_name: str = saved.details.get("target") or ""
        self.cutoff: float | None = saved.details.get("cutoff")  # of a high risk, or of a positive call
        self.pools_patients = False  # whether all of a patient's slides are one bag
        self.uniform = False  # mean pooling, whose attention says nothing
        self._apply: Callable[[Bag], tuple[np.ndarray | None, np.ndarray]]
        if self.task == "linear":
            self._apply = _linear(saved, device)
        else:
            import torch

            from slidewise.probes.mil.models import Ensemble

            ensemble = Ensemble.of(saved, torch.device(device), network)
            self._apply = lambda bag: ensemble(bag.read().to(device))
            self.table_target = ensemble.settings.table_target
            self.columns = self.classes if self.classes and ensemble.networks[0].attends_by_class else ("attention",)
            self.pools_patients = ensemble.settings.bag == "patient"
            self.uniform = not ensemble.networks[0].attends
        self.target = self.table_target.kind
        self.shares = mean_shares(saved.details)  # of the classes in training

    @classmethod
    def load(
        cls,
        run: str | Path,
        encoder: str | None = None,
        device: ArrayDevice = NUMPY,
        network: str | type | None = None,
    ) -> Self:
        """Load a model from the --out of `probe linear` or `mil`, or from one model's file."""
        return cls(load_model(run, encoder), device, network)

    def check(self, store: Store) -> str:
        """The folder of `store` with the features that it was fitted on. Refuses another encoder or scale."""
        problems = []
        for encoder in sorted(store.encoders or [store.choose_encoder(None)], key=lambda name: name != self.encoder):
            slide = next(_readable(store, encoder), None)
            if slide:
                found = self._difference(slide)
                if not found:
                    return encoder
                problems.append(f"In its {encoder}, {found}.")
        refusal = f"{store.root} does not hold the features that the model was fitted on ({self.encoder})."
        raise SlidewiseError(" ".join([refusal, *problems[:3]]))

    def doubts(self, slide: SlideFeatures) -> Iterator[Notice]:
        """Warnings about what cannot be checked in these features, or differs without being wrong."""
        given = FittedOn.of(slide)
        fitted = self.fitted_on
        if fitted.settings.get("weights_hash") == UNKNOWN_WEIGHTS and "mpp" not in fitted.settings:
            yield Notice(
                "unknown-scale",
                "These imported features do not state their scale. The predictions hold only if they were extracted "
                "with the same settings as the model's.",
            )
        elif fitted.patches and not given.patches:
            yield Notice(
                "unknown-scale",
                "The model was fitted on patch images, whose scale is not known. These tiles are "
                f"{given.settings['tile']} px at {given.settings['mpp']:g} µm/px, and the predictions hold only if "
                "the patches were too. --mpp and --tile say what they were.",
            )
        elif given.patches and not fitted.patches:
            yield Notice(
                "unknown-scale",
                "The scale of patch images is not known. The predictions hold only if each is "
                f"{fitted.settings['tile'] * fitted.settings['mpp']:g} µm wide, as the model's tiles were.",
            )
        elif self.task == "mil" and not given.patches:
            found = difference(given.settings, fitted.settings, TILING_KEYS)
            if found:
                yield Notice("other-tiling", f"The bags were not tiled as the model's were: {found}.")

    def score(self, slide: SlideFeatures) -> np.ndarray:
        """(N, columns) float32: a probe's class probabilities, or attention, whose every column sums to 1."""
        return self.apply(Bag(slide.id, [Piece(slide)])).tiles

    def apply(self, bag: Bag) -> BagScores:
        """Score a bag. Refuses features that are not of the kind that the model was fitted on."""
        for piece in bag.pieces:
            found = self._difference(piece.file)
            if found:
                raise SlidewiseError(f"{piece.file.path} is not what the model was fitted on: {found}.")
        if not bag.shape[0]:
            raise SlidewiseError(f"{bag.name} has no tiles.")
        bag_probabilities, tiles = self._apply(bag)
        if not np.isfinite(tiles).all() or (bag_probabilities is not None and not np.isfinite(bag_probabilities).all()):
            raise SlidewiseError(f"The features of {bag.name} hold NaN, infinite or huge values.")
        return BagScores(tiles, bag_probabilities)

    def answer(self, bag: np.ndarray) -> dict[str, Any]:
        """A MIL model's `BagScores.bag` by the columns of predictions.csv: its class, value or risk."""
        if self.target == "value":
            return {"predicted": float(bag[0])}
        if self.target == "survival":
            return {"risk": float(bag[0]), "risk_group": risk_group(bag[0] > self.cutoff)}
        by_class = {f"p_{name}": value for name, value in zip(self.classes, bag.tolist(), strict=True)}
        return {"predicted": self.classes[self.called(bag)], **by_class}

    def called(self, bag: np.ndarray) -> int:
        """The number of the class that a MIL model calls, from `BagScores.bag`."""
        return int(called(bag, self.classes, self.cutoff, self.shares))

    def _difference(self, slide: SlideFeatures) -> str:
        given = FittedOn.of(slide)
        scale_is_known = not given.patches and not self.fitted_on.patches
        keys = (*ENCODER_KEYS, *SCALE_KEYS) if scale_is_known else ENCODER_KEYS
        return difference(given.settings, self.fitted_on.settings, keys)


def _linear(saved: SavedModel, device: ArrayDevice) -> Callable[[Bag], tuple[None, np.ndarray]]:
    if saved.tensors.keys() != {"centre", "weights", "bias"}:
        raise SlidewiseError(f"The saved probe of {saved.encoder} is damaged: it lacks its weights.")
    arrays = {name: on_device(each, device) for name, each in saved.tensors.items()}
    model = LinearModel(**arrays, converged=True, iterations=0)

    def apply(bag: Bag) -> tuple[None, np.ndarray]:
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            return None, on_host(probabilities(model, on_device(bag.array(), device)))

    return apply


def _readable(store: Store, encoder: str) -> Iterator[SlideFeatures]:
    for name in names_below(store.root / encoder, ".h5"):
        with suppress(SlidewiseError):
            yield SlideFeatures(store.features_path(encoder, name), name)
