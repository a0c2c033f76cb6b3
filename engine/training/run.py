"""`train`: from inputs and an encoder to a folder of snapshots."""

from collections.abc import Collection
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from slidewise.engine.core.errors import SlidewiseError, StoppedError
from slidewise.engine.core.settings import InputKind, Settings
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.encoders.networks import ClassAndMean
from slidewise.engine.encoders.snapshots import MARK_DIGITS, MAX_MARKS, Seen, write_snapshot
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.inputs.collect import Inputs
from slidewise.engine.training import ranks
from slidewise.engine.training.data.corpus import Corpus, Keep, open_corpus
from slidewise.engine.training.data.feed import Feed
from slidewise.engine.training.data.recipes import View
from slidewise.engine.training.fast import recycled_memory
from slidewise.engine.training.folder import TILES, RunFolder
from slidewise.engine.training.loop import Loop
from slidewise.engine.training.methods import METHODS
from slidewise.engine.training.methods.base import Course
from slidewise.engine.training.monitor import collapse
from slidewise.engine.training.report import Run, TrainingObserver
from slidewise.engine.training.settings import Hardware, Training
from slidewise.engine.training.start import load_start
from slidewise.engine.training.trainer import Trainer, build_method, choose_dtype
from slidewise.kernels.topk import faiss_problem

LEAST_SHARE = 4  # of a batch, in each process: batch norm needs two rows, and MoCo halves them


def train(
    inputs: Inputs | Corpus,
    out: str | Path,
    encoder: str,
    training: Training,
    settings: Settings = Settings(),
    hardware: Hardware = Hardware(),
    *,
    slide_mpp: float | None = None,
    kind: InputKind = "auto",
    masks: str | Path | None = None,
    max_tiles: int | None = None,
    keep: Keep | Collection[str] | None = None,
    observer: TrainingObserver | None = None,
) -> Run:
    """Train on the tiles that `embed` would cut, or go on with the run in `out`. Under torchrun, call it in each."""
    folder = RunFolder(out)
    with ranks.joined(hardware.device) as device, torch.random.fork_rng([device] if device.type == "cuda" else []):
        observer = observer if observer and not ranks.rank() else TrainingObserver()
        with ranks.first_rank_first():
            start, views, identity = check_run(out, encoder, training, hardware, device)
            options: dict[str, Any] = {"slide_mpp": slide_mpp, "kind": kind, "masks": masks, "max_tiles": max_tiles}
            options |= {"keep": keep, "cache": folder.root / TILES, "skip": [folder.root], "observer": observer}
            corpus = inputs if isinstance(inputs, Corpus) else open_corpus(inputs, settings, **options)
        identity |= {"mpp": corpus.settings.mpp, "tile": corpus.settings.tile, "tiles": len(corpus)}
        folder.check(identity := identity | {"data": corpus.digest})
        course, state = Course(training, len(corpus), hardware.search), folder.load()
        if any(other != (identity, state.done) for other in ranks.everyone((identity, state.done))):
            raise SlidewiseError("The processes see different data or checkpoints: they need one shared file system.")
        if state.done < max(1, course.steps):  # too few tiles for one step are refused by the feed
            with recycled_memory(), _feed(corpus, start, views, training, hardware, device) as feed:
                trainer = Trainer(build_method(start, course), device, hardware)
                if not ranks.rank():
                    folder.begin(identity, _facts(start, trainer, feed), [asdict(seen) for seen in corpus.sources])
                for note in (*feed.notes, _opening(start, trainer, feed, state.done)):
                    observer.note(note)
                snapshot = _Snapshots(folder, start, trainer, corpus).write
                try:
                    Loop(trainer, feed, folder, state, snapshot, observer, hardware.checkpoint_s).run()
                except StoppedError:
                    raise
                except SlidewiseError as error:  # such as a full disk
                    raise StoppedError(f"{error} The same command goes on from the last checkpoint.") from error
    specs = {epoch: f"{parse_spec(encoder).name}@{folder.snapshot(epoch)}" for epoch in training.snapshots}
    collapsed = collapse(state.history, training.epochs, METHODS[training.method].chance(course))
    return Run(folder.root, specs, state.history, len(corpus), corpus.failed, state.damaged, collapsed)


def check_run(
    out: str | Path, encoder: str, training: Training, hardware: Hardware, device: torch.device
) -> tuple[Encoder, list[View], dict[str, Any]]:
    """Refuse what can be refused before the search for tissue. Returns the start, its views and the run's identity."""
    choose_dtype(hardware.precision, device)
    if training.batch % ranks.world() or training.batch < LEAST_SHARE * ranks.world():
        raise SlidewiseError(
            f"--batch {training.batch} must give each of the {ranks.world()} processes the same number of tiles, "
            f"and at least {LEAST_SHARE}."
        )
    if training.method == "srcl" and hardware.search == "faiss" and (problem := faiss_problem(device)):
        raise SlidewiseError(f"FAISS cannot be used: {problem}. It comes with the `cpu` or the `gpu` extra.")
    start, views = load_start(encoder, training)
    identity = training.identity() | {"encoder": start.preset.network, "weights": start.weights_hash}
    identity |= {"size": start.size, "mean": list(start.mean), "std": list(start.std)}
    RunFolder(out).check(identity)
    return start, views, identity


def _feed(
    corpus: Corpus, start: Encoder, views: list[View], training: Training, hardware: Hardware, device: torch.device
) -> Feed:
    return Feed(
        corpus,
        views,
        mean=start.mean,
        std=start.std,
        batch=training.batch,
        seed=training.seed,
        rank=ranks.rank(),
        world=ranks.world(),
        device=device,
        dtype=choose_dtype(hardware.precision, device),
        augment=hardware.augment,
        decoder=hardware.decoder,
        neighbours=training.positives if training.positives_from == "spatial" else 0,
    )


class _Snapshots:
    def __init__(self, folder: RunFolder, start: Encoder, trainer: Trainer, corpus: Corpus) -> None:
        self.folder, self.start, self.trainer = folder, start, trainer
        if (count := len(start.seen.marks) + sum(len(seen.patches) or 1 for seen in corpus.sources)) > MAX_MARKS:
            raise SlidewiseError(f"A snapshot can list {MAX_MARKS:,} slides and patch files, and there are {count:,}.")
        slides = {seen.fingerprint[:MARK_DIGITS] for seen in corpus.sources if not seen.patches}
        patients = frozenset(seen.patient for seen in corpus.sources if seen.patient)
        self.seen = start.seen | Seen(frozenset(slides | corpus.patch_fingerprints()), patients)

    def write(self, epoch: int) -> None:
        module, method = self.trainer.method.encoder, self.trainer.course.training.method
        backbone = module.backbone if isinstance(module, ClassAndMean) else module
        seen = self.seen if epoch else self.start.seen
        write_snapshot(self.folder.snapshot(epoch), backbone, self.start.preset, seen, method=method, epoch=epoch)


def _facts(start: Encoder, trainer: Trainer, feed: Feed) -> dict[str, Any]:
    """Of the latest start; they are no part of the run's identity."""
    return {
        "start": start.spec,
        "peak_lr": trainer.course.training.peak_lr,
        "device": feed.device.type,
        "processes": ranks.world(),
        "precision": str(trainer.dtype).removeprefix("torch."),
        **feed.backends,
        "left_out": feed.corpus.failed,
        "versions": {name: version(name) for name in ("slidewise", "torch", "timm")},
    }


def _opening(start: Encoder, trainer: Trainer, feed: Feed, done: int) -> str:
    course = trainer.course
    where = f"{ranks.world()} x {feed.device.type}" if ranks.world() > 1 else feed.device.type
    return (
        f"{'Resuming' if done else 'Training'} {course.training.method} from {start.name} on {course.tiles:,} tiles "
        f"at {start.size} px: {course.steps - done:,} steps of {course.training.batch:,} on {where}."
    )
