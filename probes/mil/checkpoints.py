"""A run's checkpoints: one for each encoder, model and fold, named by all that decides its training."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from slidewise.engine.core.checkpoint import Checkpoint
from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.training.fingerprint import fingerprint_class
from slidewise.probes.cohort.folds import Fold
from slidewise.probes.mil.bags import Bag
from slidewise.probes.mil.models import build, network_class
from slidewise.probes.mil.network import Network
from slidewise.probes.mil.own import OwnNetwork
from slidewise.probes.mil.settings import Mil

CHECKPOINTS = "checkpoints"
SAVE_EVERY_S = 60


def fold_checkpoints(
    folder: Path, bags: Sequence[Bag], truths: np.ndarray, folds: Sequence[Fold], settings: Mil
) -> list[Checkpoint]:
    """One encoder's checkpoints in `folder`. Other features, labels, folds or settings get other files."""
    digest = hashlib.sha256()
    sets = [[fold.train.tolist(), fold.val.tolist()] for fold in folds]
    digest.update(json.dumps([settings.as_stored(), truths.tolist(), sets], sort_keys=True).encode())
    if network_class(settings) is OwnNetwork:
        digest.update(_own_code(build(bags[0].shape[1], int(truths.max()) + 1, settings)).encode())
    for bag in bags:
        for piece in bag.pieces:
            # What made the features, and a sample of them: a copy of the store, as on a cluster's node, still resumes.
            made_by = [piece.file.provenance.get(key) for key in ("fingerprint", "settings")]
            rows = len(piece) if piece.rows is None else piece.rows.tolist()
            digest.update(json.dumps([bag.name, made_by, rows], sort_keys=True).encode())
            digest.update(piece.features[[0, len(piece.features) - 1]].tobytes())
    name = digest.hexdigest()[:16]
    return [Checkpoint(folder / f"{name}-fold-{number}.pt", SAVE_EVERY_S) for number in range(len(folds))]


def announce_checkpoints(folder: Path, own: Sequence[Checkpoint], observer: Observer) -> None:
    """Say whether this run resumes, and warn of checkpoints that it cannot use."""
    present = set(_files_in(folder))
    usable = present.intersection(checkpoint.path for checkpoint in own)
    if usable:
        observer.note(f"Resuming {len(usable):,} of the {len(own):,} networks from their checkpoints.")
    if present - usable:
        text = (
            f"{folder} holds checkpoints of an interrupted run with other settings, labels or features. "
            "This run does not use them, and deletes them when it has finished."
        )
        observer.warn(Notice("other-checkpoints", text))


def remove_checkpoints(folder: Path) -> None:
    """Delete every fold's checkpoint, and the folder if nothing else is in it."""
    for path in _files_in(folder):
        Checkpoint(path).remove()
    with suppress(OSError):
        folder.rmdir()


def _own_code(network: Network) -> str:
    """The layers of a user's network and their code, which may change between two runs."""
    return repr([network, *(fingerprint_class(type(layer)) for layer in network.modules())])


def _files_in(folder: Path) -> list[Path]:
    return list(folder.glob("[!.]*-fold-*.pt"))
