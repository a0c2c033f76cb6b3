"""The one call behind `slidewise finetune`."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch

from slidewise.engine.core.allocator import recycled_memory
from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.identity import hashed_text, stored_settings
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.run_folder import Manifest
from slidewise.engine.core.text import some
from slidewise.engine.core.validation import check_choice
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.encoders.snapshots import MARK_DIGITS, MAX_MARKS, Seen
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.inputs.fingerprint import mask_fingerprint, patch_fingerprint
from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.cohort.overlap import overlap_warning
from slidewise.probes.dense.checkpoint import (
    CHECKPOINT,
    RELEASED_CHECKPOINT,
    TuningCheckpoint,
    TuningProgress,
    Validation,
    read_released_checkpoint,
)
from slidewise.probes.dense.classifying import ClassificationTask
from slidewise.probes.dense.detecting import DetectionTask
from slidewise.probes.dense.examples import Found, find_examples
from slidewise.probes.dense.loop import train
from slidewise.probes.dense.model import ModelSpec, TaskModel, exact_convolutions
from slidewise.probes.dense.report import FILES, Finetuned, write_report
from slidewise.probes.dense.segmenting import SegmentationTask
from slidewise.probes.dense.settings import SETTINGS, Classify, Detect, Segment, TaskName, Tuning
from slidewise.probes.dense.splitting import divide
from slidewise.probes.dense.task import TuningTask
from slidewise.probes.report.folder import ReportFolder, unlisted_manifest
from slidewise.probes.scoring.saved import SavedModel, load_model, model_file, saved_encoders

# These change no weight, or do so only through the data, whose digest is compared in their place.
INCIDENTAL = ("device", "examples", "labels", "split_file", "annotations", "test", "val", "group", "boxes")
# What version 1 of a checkpoint and of a saved model stores of each task's settings.
_TRAINING = ("steps", "batch", "lr", "encoder_lr", "weight_decay", "validations", "seed", "held_out", "slide_mpp")
STORED_SETTINGS = {
    "classify": (*_TRAINING, "label_column"),
    "segment": (*_TRAINING, "mpp", "crop", "foreground"),
    "detect": (*_TRAINING, "mpp", "crop", "foreground", "categories", "keep_empty", "radius_um", "radius_px"),
}


def finetune(
    task: TaskName,
    data: str | Path,
    encoder: str,
    out: str | Path,
    settings: Tuning | None = None,
    *,
    overwrite: bool = False,
    observer: Observer | Callable[[str], None] | None = None,
) -> Finetuned:
    """Train an encoder with a task's head, score it on the test images, and write the model and its report.

    The same call resumes an interrupted run, and scores a finished one again without training.

    Args:
        task: "classify", "detect" or "segment".
        data: The folder of labelled images. For "detect" it may also be a COCO file.
        encoder: The encoder to start from, as NAME or NAME@WEIGHTS.
        out: The folder for the model and the report.
        settings: A `Classify`, `Detect` or `Segment`, to match the task. None takes the defaults.
        overwrite: Replace another fine-tuning run in `out`, which is otherwise refused.
        observer: Hears of the progress and of warnings.
    """
    check_choice("task", task, TaskName)
    settings = settings or SETTINGS[task]()
    if not isinstance(settings, SETTINGS[task]):
        raise SlidewiseError(f"The task {task} takes {SETTINGS[task].__name__} settings.")
    device = choose_device(settings.device)
    parse_spec(encoder)
    with (
        ReportFolder(out, "finetune", (*FILES, CHECKPOINT), _unlisted_run) as folder,
        SlideReader() as reader,
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        exact_convolutions(device),
    ):
        return _finetune(user_path(data), encoder, folder, settings, overwrite, device, reader, as_observer(observer))


def _finetune(
    data: Path,
    encoder: str,
    folder: ReportFolder,
    settings: Tuning,
    overwrite: bool,
    device: torch.device,
    reader: SlideReader,
    observer: Observer,
) -> Finetuned:
    reader.start()  # it is ready by the time the encoder has been loaded
    found = find_examples(data, folder.path, settings)
    split = divide(found, settings)
    start = load_encoder(encoder)
    if start.preset.library != "timm":
        raise SlidewiseError(f"{encoder} cannot be fine-tuned: a saved model is built again by timm, which lacks it.")
    preset = replace(start.preset, width=start.width)
    found.warnings += _overlap(found, start.seen, start.name)
    task = _prepare(found, settings, preset, reader)
    torch.manual_seed(settings.seed)
    model = TaskModel(ModelSpec(settings.name, found.classes, preset, **task.spec_fields), start.module).on(device)

    run = stored_settings(settings, STORED_SETTINGS[settings.name], never=(*INCIDENTAL, *settings.table_options()))
    run |= {"task": settings.name, "encoder": start.name, "data": _digest(found)}
    checkpoint = TuningCheckpoint(folder.path, json.loads(json.dumps(run)))
    finished = _tie_to_run(folder, checkpoint, start.name, overwrite, observer)
    for line in (*found.notes, split):
        observer.note(line)
    for warning in found.warnings:
        observer.warn(warning)
    try:
        if finished:
            observer.note("This run has finished training, and is only scored again.")
            model = TaskModel.rebuild(finished).on(device)
            progress = TuningProgress(history=[Validation(**each) for each in finished.details["history"]])
        else:
            progress = train(model, task, settings, checkpoint, observer)
        with recycled_memory():
            assessment = task.assess(model, found.subset("test"), pictures=settings.examples)
    except SlideError as error:
        raise SlidewiseError(f"Training diverged: {error}. Lower --lr and --encoder-lr.") from error
    except torch.OutOfMemoryError as error:
        raise SlidewiseError("The GPU's memory is full: lower --batch.") from error

    marks = [each.fingerprint[:MARK_DIGITS] for each in found.examples if each.split != "test"]
    history = [asdict(each) for each in progress.history]
    saved = model.saved(start.name, run=checkpoint.run, history=history, seen="".join(marks[:MAX_MARKS]))
    result = write_report(folder, task, assessment, progress, saved, split, data.resolve().name)
    checkpoint.remove()
    return result


def _prepare(found: Found, settings: Tuning, preset: Preset, reader: SlideReader) -> TuningTask:
    if isinstance(settings, Detect):
        return DetectionTask(found, settings, reader)
    if isinstance(settings, Segment):
        return SegmentationTask(found, settings, reader)
    assert isinstance(settings, Classify)
    return ClassificationTask(found, settings, preset, reader)


def _overlap(found: Found, seen: Seen, encoder: str) -> list[str]:
    """Training may have taken an image for a slide or for a patch, whose fingerprints differ."""
    tested = found.subset("test")
    known = [
        each.id
        for each in tested
        if seen.holds(each.fingerprint, each.source.patient or each.group)
        or (seen.marks and seen.holds(patch_fingerprint(each.source.path) or ""))
    ]
    return [overlap_warning(len(known), len(tested), "images", [encoder], some(known))] if known else []


def _digest(found: Found) -> str:
    """A hash of all that training reads. A test image that turns out damaged can be replaced without training again."""
    digest = hashlib.sha256(repr(found.classes).encode())
    for each in (*found.subset("train"), *found.subset("val")):
        # This text is fixed by the format of a checkpoint.
        scale = hashed_text("Scale", {"mpp": each.scale.mpp, "source": each.scale.source}) if each.scale else None
        mask = mask_fingerprint(each.mask)
        text = f"({each.fingerprint!r}, {each.split!r}, {each.label!r}, {scale}, {each.source.mpp!r}, {mask!r})"
        digest.update(text.encode())
        if each.boxes is not None:
            digest.update(each.boxes.corners.tobytes() + each.boxes.classes.tobytes())
    return digest.hexdigest()[:16]


def _tie_to_run(
    folder: ReportFolder, checkpoint: TuningCheckpoint, encoder: str, overwrite: bool, observer: Observer
) -> SavedModel | None:
    """Refuse a folder that holds another run's work. Returns this run's model, if it has finished."""
    has_work = checkpoint.exists() or bool(folder.earlier_models)  # a run that failed at once has left none
    try:
        folder.check_job(checkpoint.run, overwrite=overwrite or not has_work)
    except SlidewiseError as error:
        raise SlidewiseError(f"{error} --overwrite replaces it.") from error
    file = model_file(encoder)
    finished = load_model(folder.path / file) if file in folder.earlier_models else None
    if finished is None or finished.details.get("run") != checkpoint.run:
        finished = None
        folder.expect_models([file], observer, overwrite=True)  # any other run's are those that --overwrite named
    folder.begin()
    return finished


def _unlisted_run(path: Path) -> Manifest | None:
    """A folder of version 0.2.0 names its run in its checkpoint, or else in its model."""
    manifest = unlisted_manifest(path)
    if manifest is None or manifest.command != "finetune":
        return manifest
    state = read_released_checkpoint(path / RELEASED_CHECKPOINT)
    if state:
        return replace(manifest, job=state["run"])
    encoders = saved_encoders(path)
    if encoders:
        return replace(manifest, job=load_model(path, encoders[0]).details.get("run", {}))
    return manifest
