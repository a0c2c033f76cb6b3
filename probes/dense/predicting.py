"""`slidewise predict` for the models that `finetune` saves, which read pixels and hold their own encoder."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from slidewise.engine.annotations.regions import chosen_classes
from slidewise.engine.core.atomic import remove, write_atomically
from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import Runtime
from slidewise.engine.core.text import some
from slidewise.engine.encoders.snapshots import Seen, marks_in
from slidewise.engine.inputs.collect import Inputs, collect, with_unique_ids
from slidewise.engine.inputs.fingerprint import fingerprint, selection_fingerprint
from slidewise.engine.inputs.source import PATCH_SUFFIXES, Source, without_suffix
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.tissue.scale import choose_level, resolve_scale
from slidewise.engine.training.fast import accelerate
from slidewise.probes.dense.applying import FILES, Application, EmptyError, Tissue, Totals
from slidewise.probes.dense.canvas import Canvas
from slidewise.probes.dense.model import Model
from slidewise.probes.dense.patches import Entry, classify_patches
from slidewise.probes.predict.folder import ABOUT, TABLE, Folder, Predictions
from slidewise.probes.predict.settings import Reading
from slidewise.probes.report.files import csv_bytes
from slidewise.probes.scoring.saved import SavedModel

FORMAT_VERSION = 1
RECORDS = "records"
COLUMNS = ("slide_id", "patient_id", "status", "reason", "seen_in_training")


def predict_dense(
    saved: SavedModel,
    inputs: Inputs,
    out: Path,
    reading: Reading = Reading(),
    runtime: Runtime = Runtime(),
    observer: Observer = Observer(),
) -> Predictions:
    """An input that fails is in the result, and the rest are done. The same call resumes."""
    folder = Folder(out, saved, None)
    for name in () if (out / ABOUT).exists() else (*FILES, RECORDS):
        if os.path.lexists(out / name):
            raise SlidewiseError(f"{out / name} exists and was not written by `predict`: choose another --out.")
    model = _with_scale(Model.rebuild(saved), reading).on(choose_device(runtime.device))
    accelerate(model)
    classes = chosen_classes(reading.regions, reading.region_classes)
    collected = collect(inputs, reading.kind, reading.masks, [out], reading.regions, classes)
    for text in collected.notes:
        observer.note(text if saved.task == "classify" else text.replace(", taken as they are", ""))
    folder.claim()
    threads = torch.get_num_threads()
    torch.set_num_threads(runtime.threads or threads)
    seen = Seen(marks_in(saved.details.get("seen", "")))
    try:
        found = _Job(model, seen, out, reading, observer).run(collected.sources)
    finally:
        torch.set_num_threads(threads)
    folder.claim(found.warnings)
    return found


def _with_scale(model: Model, reading: Reading) -> Model:
    """The user may say what a model was fitted at only where it does not know."""
    plan = model.blueprint
    if reading.weights or (reading.tile and plan.task != "classify"):
        raise SlidewiseError(f"--{'weights' if reading.weights else 'tile'} does not apply to a `finetune` model.")
    if plan.mpp and (reading.mpp not in (None, plan.mpp) or reading.tile not in (None, plan.tile)):
        tiles = f", on tiles of {plan.tile} px" if plan.tile else ""
        raise SlidewiseError(f"The model was fitted at {plan.mpp:g} µm/px{tiles}: leave out --mpp and --tile.")
    if plan.task == "classify" and not plan.mpp and bool(reading.mpp) != bool(reading.tile):
        raise SlidewiseError("Give both --mpp and --tile: the scale and the side of the patches that it learnt from.")
    model.blueprint = replace(plan, mpp=plan.mpp or reading.mpp, tile=plan.tile or reading.tile)
    return model


class _Job:
    def __init__(self, model: Model, seen: Seen, out: Path, reading: Reading, observer: Observer) -> None:
        self.model, self.seen, self.out, self.reading, self.observer = model, seen, out, reading, observer
        self.number, self.total = 0, 1  # of the inputs

    def run(self, sources: list[Source]) -> Predictions:
        images = [
            Source(without_suffix(name), source.path / name, problem=source.problem)
            for source in sources
            for name in source.patches
        ]
        plain, entries = {image.path for image in images}, []
        queue = [source for source in sources if not source.patches]
        if self.model.blueprint.task == "classify":
            if images:
                entries += classify_patches(
                    self.model, images, self.reading.slide_mpp, self.seen, self.out, self.observer
                )
        else:
            queue = with_unique_ids(queue + images)
            if self.reading.kind == "patches":  # those of a manifest too
                plain |= {source.path for source in queue if source.path.suffix.lower() in PATCH_SUFFIXES}
        for number, source in enumerate(queue):
            self.number, self.total = number, len(queue)
            entries.append(entry := self._settle(source, source.path in plain))
            if entry["status"] != "done":
                self.observer.note(f"{source.id}: {entry['status']}: {entry['reason']}")
        return self._finish(entries)

    def _settle(self, source: Source, plain: bool) -> Entry:
        record = self.out / RECORDS / f"{source.id}.json"
        paths = {kind: self.out / kind / f"{source.id}{suffix}" for kind, suffix in FILES.items()}
        entry: Entry = {"format_version": FORMAT_VERSION, "slide_id": source.id, "patient_id": source.patient}
        try:
            if source.problem:
                raise SlideError(source.problem)
            plan, own = self.model.blueprint, fingerprint(source)
            read = [own, selection_fingerprint(source), source.mpp, self.reading.slide_mpp, plain, plan.mpp, plan.tile]
            if source.regions:
                read += source.regions.classes
            earlier = _read_record(record)
            if earlier and earlier["read"] == read and all(paths[kind].exists() for kind in earlier["files"]):
                return earlier | entry
            if earlier and earlier["read"] != read and not self.reading.overwrite:
                raise SlideError("it was predicted from another file, mask or scale; --overwrite replaces that")
        except SlideError as error:
            return entry | {"status": "failed", "reason": str(error)}
        entry |= {"read": read, "seen_in_training": self.seen.holds(own)}
        remove(record, *paths.values())
        try:
            totals, doubts = self._apply(source, plain, paths)
            entry |= {"status": "done", "totals": totals, "doubts": doubts}
        except EmptyError as error:
            entry |= {"status": "empty", "reason": str(error)}
        except SlideError as error:
            remove(*paths.values())
            return entry | {"status": "failed", "reason": str(error)}
        entry["files"] = [kind for kind, path in paths.items() if path.exists()]
        write_atomically(record, json.dumps(entry).encode())
        return entry

    def _apply(self, source: Source, plain: bool, paths: dict[str, Path]) -> tuple[Totals, list[str]]:
        """A plain image is predicted whole; a slide, on its tissue."""
        plan, scale, tissue = self.model.blueprint, None, None
        with open_slide(*source.files) as slide:
            if plan.mpp is None and not plain:
                raise SlideError(
                    "the model does not know the scale that it was fitted at: give that with --mpp"
                    f"{' and --tile' * (plan.task == 'classify')}, or take images as they are with --as patches"
                )
            if plan.mpp:
                scale = resolve_scale(slide.scale, source.mpp, self.reading.slide_mpp)
                try:
                    choose_level(slide, scale, plan.mpp)
                except SlideError as error:  # whose advice is for `embed`
                    raise SlideError(
                        f"it is too coarse: {max(scale.mpp):.4g} µm/px, and the model was fitted at {plan.mpp:.4g}"
                    ) from error
                if not plain:
                    tissue = Tissue.of(slide, scale, plan.mpp, source, rim=plan.task != "classify")
                    if not tissue.mask.any():
                        raise EmptyError("no tissue was found")
            return Application(self.model, Canvas(slide, scale, plan.mpp), scale, tissue, paths, self._progress).run()

    def _progress(self, share: float) -> None:
        self.observer.progress(0, self.number, self.total, (self.number + share) / self.total)

    def _finish(self, entries: list[Entry]) -> Predictions:
        """The table also keeps what earlier runs put in this folder."""
        earlier = filter(None, map(_read_record, (self.out / RECORDS).rglob("[!.]*.json")))
        listed = dict(sorted({entry["slide_id"]: entry for entry in (*earlier, *entries)}.items()))
        totals = list(dict.fromkeys(key for entry in listed.values() for key in entry.get("totals", ())))
        lines = ([*map(entry.get, COLUMNS), *map(entry.get("totals", {}).get, totals)] for entry in listed.values())
        write_atomically(self.out / TABLE, csv_bytes((*COLUMNS, *totals), lines))
        warnings = [f"{entry['slide_id']}: {doubt}." for entry in entries for doubt in entry.get("doubts", ())]
        if seen := [entry["slide_id"] for entry in entries if entry.get("seen_in_training")]:
            warnings.append(f"The model learnt from {len(seen):,} of these, so they are no test of it: {some(seen)}.")
        failed = {entry["slide_id"]: entry["reason"] for entry in entries if entry["status"] == "failed"}
        return Predictions(self.out / TABLE, sum(entry["status"] == "done" for entry in entries), failed, warnings)


def _read_record(path: Path) -> Entry | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (entry := json.loads(path.read_bytes()))["format_version"] == FORMAT_VERSION:
            return entry
    return None
