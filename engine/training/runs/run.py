"""`train`: from inputs and an encoder to a folder of snapshots."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from slidewise.engine.core.allocator import recycled_memory
from slidewise.engine.core.errors import SlidewiseError, StoppedError
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.settings import InputKind, Settings
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.encoders.networks import Wrapper
from slidewise.engine.encoders.own_scale import choose_scale
from slidewise.engine.encoders.snapshots import MARK_DIGITS, MAX_MARKS, Seen, write_snapshot
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.inputs.collect import Inputs
from slidewise.engine.inputs.patients import patient_of
from slidewise.engine.training import ranks
from slidewise.engine.training.data.corpus import Corpus, Keep, open_corpus
from slidewise.engine.training.data.feed import Feed
from slidewise.engine.training.methods import method_class
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.recomputation import check_checkpointing
from slidewise.engine.training.runs.folder import TILES, TrainingFolder, TrainingState
from slidewise.engine.training.runs.loop import TrainingLoop
from slidewise.engine.training.runs.memory import MIN_LOCAL_BATCH, MemoryCheck
from slidewise.engine.training.runs.monitor import collapse
from slidewise.engine.training.runs.report import NOT_MEASURED, Run, Verdict
from slidewise.engine.training.runs.start import load_start, settle_defaults
from slidewise.engine.training.runs.trainer import Trainer, build_method, choose_dtype, describe_defaults
from slidewise.engine.training.runs.watch import Watch
from slidewise.engine.training.settings import Hardware, Training
from slidewise.kernels.topk import faiss_problem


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
    tiles_from: str | Path | None = None,
    max_tiles: int | None = None,
    keep: Keep | Collection[str] | None = None,
    observer: Observer | Callable[[str], None] | None = None,
) -> Run:
    """Train an encoder without labels on the tiles that `embed` would cut, or resume the run in `out`.

    Under torchrun, call it in every process.

    Args:
        inputs: Slides, folders of slides or of patches, or manifests; or a corpus from `open_corpus`.
        out: The run's folder: a new one, or one whose run is to be resumed.
        encoder: The encoder to start from, as `--encoder` takes it. `NAME@random` trains from scratch.
        training: The method, and all that decides the trained weights.
        settings: The scale and size of the tiles. Where they are not given, a run that is resumed keeps its own, and
            a new one takes its encoder's.
        hardware: The device and libraries to use. A run may be resumed with others.
        slide_mpp: Microns per pixel of slides that state no believable scale.
        kind: Whether small plain images are slides or patches.
        masks: A folder of your own tissue masks, named by slide id.
        tiles_from: A store of these slides. Its tiles are taken, at its scale, without a new search for tissue.
        max_tiles: Train on a random but fixed sample of at most so many tiles of each slide.
        keep: The slide ids or patch paths to train on, or a function of such a name and its patient that says so.
        observer: Hears of progress, notes and warnings.

    Raises:
        SlidewiseError: The run could not start, or it stopped. The same call resumes a run that stopped.
    """
    folder = TrainingFolder(out, hardware.checkpoint_s)
    with ranks.joined(hardware.device) as device, _own_torch_state(device), ExitStack() as claim:
        observer = as_observer(observer) if ranks.is_first() else as_observer(lambda message: None)
        with ranks.first_rank_first():
            if ranks.is_first():
                claim.enter_context(folder.claimed())
            start, training, identity = check_run(out, encoder, training, hardware, device)
            if isinstance(inputs, Corpus):
                corpus = inputs
            else:
                own_scale = choose_scale(settings, {start.name: start.preset}, folder.binding_identity())
                corpus = open_corpus(
                    inputs,
                    settings if tiles_from else own_scale,
                    slide_mpp=slide_mpp,
                    kind=kind,
                    masks=masks,
                    tiles_from=tiles_from,
                    max_tiles=max_tiles,
                    keep=keep,
                    any_split=folder.trained_on(),
                    cache=folder.root / TILES,
                    skip=[folder.root],
                    observer=observer,
                )
            identity |= {"mpp": corpus.settings.mpp, "tile": corpus.settings.tile}
            identity |= {"tiles": len(corpus), "data": corpus.digest}
            folder.check(identity, whole=True)
        schedule = Schedule(training, len(corpus), hardware.search)
        state = folder.load()
        if any(other != (identity, state.done) for other in ranks.gather_objects((identity, state.done))):
            raise SlidewiseError("The processes see different data or checkpoints: they need one shared file system.")
        if state.done < max(1, schedule.steps):  # too few tiles for one step are refused by the feed
            with (
                _managed_memory(start, schedule, hardware, device, state, observer),
                _open_feed(corpus, start, training, hardware, device) as feed,
            ):
                trainer = Trainer(build_method(start, schedule), device, hardware)
                _run_loop(trainer, feed, folder, state, start, identity, observer)
            state = ranks.gather_objects(state)[0]  # only the first process has measured the encoder
    name = parse_spec(encoder).name
    snapshots = {epoch: f"{name}@{folder.snapshot(epoch)}" for epoch in training.snapshots}
    collapsed = collapse(state.history, training.epochs, method_class(training).chance(schedule))
    failed = corpus.failed | state.failed
    verdict = Verdict(**state.verdict) if state.verdict else NOT_MEASURED
    return Run(folder.root, snapshots, state.history, len(corpus), failed, state.damaged, collapsed, verdict)


def check_run(
    out: str | Path, encoder: str, training: Training, hardware: Hardware, device: torch.device
) -> tuple[Encoder, Training, dict[str, Any]]:
    """Refuse what can be refused before the search for tissue.

    Returns the start, `training` with its defaults settled, and the run's identity.
    """
    folder = TrainingFolder(out)
    training = settle_defaults(training, encoder, folder.binding_identity())
    choose_dtype(hardware.precision, device)
    if training.batch % ranks.world() or training.batch < MIN_LOCAL_BATCH * ranks.world():
        raise SlidewiseError(
            f"--batch {training.batch} must give each of the {ranks.world()} processes the same number of tiles, "
            f"and at least {MIN_LOCAL_BATCH}."
        )
    if training.method_defaults.mines and hardware.search == "faiss":
        problem = faiss_problem(device)
        if problem:
            raise SlidewiseError(f"FAISS cannot be used: {problem}. It comes with the `cpu` or the `gpu` extra.")
    start, _ = load_start(encoder, training)
    if hardware.gradient_checkpointing:
        check_checkpointing(start.module)
    network = start.preset.network if start.preset.library == "timm" else start.architecture
    identity = training.identity() | {"encoder": network, "weights": start.weights_hash}
    identity |= {"size": start.size, "mean": list(start.mean), "std": list(start.std)}
    folder.check(identity)
    has_begun = folder.binding_identity() is not None
    if not (has_begun and folder.snapshot(training.epochs).exists()):
        MemoryCheck(start, hardware, device, has_begun).plan(training)
    return start, training, identity


@contextmanager
def _own_torch_state(device: torch.device) -> Iterator[None]:
    """Put back the random generators and flags that training changes."""
    benchmark = torch.backends.cudnn.benchmark
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def _managed_memory(
    start: Encoder,
    schedule: Schedule,
    hardware: Hardware,
    device: torch.device,
    state: TrainingState,
    observer: Observer,
) -> Iterator[None]:
    """Check the memory now that the run's length is known. Keep what is freed, if there is room for that."""
    tiles = max(schedule.tiles, schedule.training.batch)
    plan = MemoryCheck(start, hardware, device, state.done > 0).plan(schedule.training, tiles)
    if plan.warning:
        observer.warn(plan.warning)
    try:
        with recycled_memory() if plan.recycles else nullcontext():
            yield
    except torch.OutOfMemoryError as error:
        raise StoppedError(
            f"The GPU ran out of memory at step {state.done + 1:,}. Free it of other jobs, or give a smaller --batch, "
            "which a run accepts until its first checkpoint."
        ) from error


def _open_feed(corpus: Corpus, start: Encoder, training: Training, hardware: Hardware, device: torch.device) -> Feed:
    return Feed(
        corpus,
        training.views(start.size),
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


def _run_loop(
    trainer: Trainer,
    feed: Feed,
    folder: TrainingFolder,
    state: TrainingState,
    start: Encoder,
    identity: dict[str, Any],
    observer: Observer,
) -> None:
    snapshots = _SnapshotWriter(folder, start, trainer, feed.corpus)
    if ranks.is_first():
        folder.begin(identity, _facts(start, trainer, feed), [asdict(info) for info in feed.corpus.sources])
    for note in feed.notes:
        observer.note(note)
    observer.note(_opening(start, trainer, feed, state.done))
    try:
        watch = Watch(trainer, start, feed.corpus) if ranks.is_first() else None
        TrainingLoop(trainer, feed, folder, state, snapshots.write, watch, observer).run()
    except StoppedError:
        raise
    except SlidewiseError as error:  # such as a full disk
        raise StoppedError(f"{error} The same command goes on from the last checkpoint.") from error
    if ranks.is_first():
        folder.finish()


class _SnapshotWriter:
    """Writes the encoder with what it has seen, and with the scale that it was trained at."""

    def __init__(self, folder: TrainingFolder, start: Encoder, trainer: Trainer, corpus: Corpus) -> None:
        self.folder = folder
        self.start = start
        self.trainer = trainer
        self.scale = {"mpp": corpus.settings.mpp, "tile": corpus.settings.tile}
        count = len(start.seen.marks) + sum(len(info.patches) or 1 for info in corpus.sources)
        if count > MAX_MARKS:
            raise SlidewiseError(f"A snapshot can list {MAX_MARKS:,} slides and patch files, and there are {count:,}.")
        slides = {info.fingerprint[:MARK_DIGITS] for info in corpus.sources if not info.patches}
        patients = frozenset(filter(None, (patient_of(info.id, info.patient) for info in corpus.sources)))
        self.seen = start.seen | Seen(frozenset(slides | corpus.patch_fingerprints()), patients)

    def write(self, epoch: int) -> None:
        module = self.trainer.method.encoder
        backbone = module.backbone if isinstance(module, Wrapper) else module
        write_snapshot(
            self.folder.snapshot(epoch),
            backbone,
            self.start.preset,
            self.seen if epoch else self.start.seen,
            method=self.trainer.schedule.training.method_name,
            epoch=epoch,
            trained_at=self.scale,
        )


def _facts(start: Encoder, trainer: Trainer, feed: Feed) -> dict[str, Any]:
    """Of the latest start; they are no part of the run's identity."""
    return {
        "start": start.spec,
        "peak_lr": trainer.schedule.training.peak_lr,
        "device": feed.device.type,
        "processes": ranks.world(),
        "precision": str(trainer.dtype).removeprefix("torch."),
        **feed.backends,
        "left_out": feed.corpus.failed,
        "versions": {name: version(name) for name in ("slidewise", "torch", "timm")},
    }


def _opening(start: Encoder, trainer: Trainer, feed: Feed, done: int) -> str:
    schedule = trainer.schedule
    verb = "Resuming" if done else "Training"
    where = f"{ranks.world()} x {feed.device.type}" if ranks.world() > 1 else feed.device.type
    return (
        f"{verb} {schedule.training.method_name} from {start.name} on {schedule.tiles:,} tiles at {start.size} px: "
        f"{schedule.steps - done:,} steps of {schedule.training.batch:,} on {where}. "
        f"{describe_defaults(trainer.method)}"
    )
