"""The one call behind `slidewise finetune`."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from slidewise.engine.core.allocator import recycled_memory
from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.identity import hashed_text, stored_settings
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.text import some
from slidewise.engine.core.validation import check_choice
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.encoders.snapshots import MARK_DIGITS, MAX_MARKS, Seen
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.inputs.fingerprint import mask_fingerprint, patch_fingerprint
from slidewise.engine.store.store import settings_difference
from slidewise.probes.cohort.overlap import overlap_warning
from slidewise.probes.dense.checkpoint import CHECKPOINT, Checkpoint, Progress, Validation
from slidewise.probes.dense.classifying import Classifying
from slidewise.probes.dense.detecting import Detecting
from slidewise.probes.dense.examples import Found, find_examples
from slidewise.probes.dense.loop import train
from slidewise.probes.dense.model import Blueprint, Model
from slidewise.probes.dense.report import FILES, Finetuned, write_report
from slidewise.probes.dense.segmenting import Segmenting
from slidewise.probes.dense.settings import SETTINGS, Classify, Detect, Segment, TaskName, Tuning
from slidewise.probes.dense.splitting import divide
from slidewise.probes.dense.task import Task
from slidewise.probes.report.files import check_folder
from slidewise.probes.scoring.saved import SavedModel, load_model, saved_encoders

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
    note: Callable[[str], None] = lambda _: None,
) -> Finetuned:
    """Train the encoder with the task's head, score the test images, and write the model and its report in `out`.

    The same call resumes an interrupted run, and scores a finished one again without training.
    """
    check_choice("task", task, TaskName)
    settings, out = settings or SETTINGS[task](), user_path(out)
    if not isinstance(settings, SETTINGS[task]):
        raise SlidewiseError(f"The task {task} takes {SETTINGS[task].__name__} settings.")
    device, reported = choose_device(settings.device), check_folder(out, FILES)
    parse_spec(encoder)
    found = find_examples(user_path(data), out, settings)
    split = divide(found, settings)
    start = load_encoder(encoder)
    preset = replace(start.preset, width=start.width)
    found.warnings += _overlap(found, start.seen, start.name)
    job = _prepare(found, settings, preset)
    run = stored_settings(settings, STORED_SETTINGS[task], never=(*INCIDENTAL, *settings.table_options()))
    run |= {"task": task, "encoder": start.name, "data": _digest(found)}
    checkpoint = Checkpoint(out / CHECKPOINT, json.loads(json.dumps(run)))
    check_folder(out, [SavedModel(task, start.name, (), {}).file])

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        model = Model(Blueprint(task, found.classes, preset, **job.shape), start.module).on(device)
        finished = _claim(checkpoint, start.name, bool(reported), overwrite)
        for line in (*found.notes, split, *(f"Warning: {text}" for text in found.warnings)):
            note(line)
        try:
            if finished:
                note("This run has finished training, and is only scored again.")
                model = Model.rebuild(finished).on(device)
                progress = Progress(history=[Validation(**each) for each in finished.details["history"]])
            else:
                progress = train(model, job, settings, checkpoint, note)
            with recycled_memory():
                verdict = job.judge(model, found.subset("test"), pictures=settings.examples)
        except SlideError as error:
            raise SlidewiseError(f"Training diverged: {error}. Lower --lr and --encoder-lr.") from error
        except torch.OutOfMemoryError as error:
            raise SlidewiseError("The GPU's memory is full: lower --batch.") from error
    seen = "".join([each.fingerprint[:MARK_DIGITS] for each in found.examples if each.split != "test"][:MAX_MARKS])
    saved = model.saved(start.name, run=checkpoint.run, history=list(map(asdict, progress.history)), seen=seen)
    result = write_report(out, job, verdict, progress, saved, split)
    checkpoint.remove()
    return result


def _prepare(found: Found, settings: Tuning, preset: Preset) -> Task:
    if isinstance(settings, Detect):
        return Detecting(found, settings)
    if isinstance(settings, Segment):
        return Segmenting(found, settings)
    assert isinstance(settings, Classify)
    return Classifying(found, settings, preset)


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
    """Of all that training reads. A test image that turns out damaged can be replaced without training again."""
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


def _claim(checkpoint: Checkpoint, encoder: str, reported: bool, overwrite: bool) -> SavedModel | None:
    """Refuse a folder that holds other work. Returns this run's model, if it has finished."""
    out, finished = checkpoint.path.parent, None
    earlier: dict[str, Any] | None = checkpoint.stored_run()
    if earlier is None and reported:
        names = saved_encoders(out)
        finished = load_model(out, encoder if encoder in names else names[0]) if names else None
        earlier = finished.details.get("run", {}) if finished else {}
    if earlier in (None, checkpoint.run):
        return finished
    if not overwrite:
        what = f"another run, whose {settings_difference(earlier, checkpoint.run)}" if earlier else "another report"
        raise SlidewiseError(f"{out} holds {what}. Choose another --out, or replace it with --overwrite.")
    checkpoint.remove()
    return None
