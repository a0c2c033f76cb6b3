"""Apply a fine-tuned model, which holds its own encoder, to slides and images. Each finished input is recorded."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slidewise.engine.core.atomic import remove, write_atomically
from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.progress import Notice, Observer, code_of
from slidewise.engine.core.settings import Runtime
from slidewise.engine.inputs.collect import summary, with_unique_ids
from slidewise.engine.inputs.fingerprint import fingerprint, selection_fingerprint
from slidewise.engine.inputs.source import PATCH_SUFFIXES, Source, without_suffix
from slidewise.engine.slides.images import read_patch
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.training.fast import accelerate
from slidewise.probes.dense.classifying import SAME_SIZE, classify_patches
from slidewise.probes.dense.model import TaskModel, exact_convolutions
from slidewise.probes.predict.embedding import collect_inputs
from slidewise.probes.predict.folder import RECORDS, PredictionFolder
from slidewise.probes.predict.outputs import (
    PATCHES,
    SUFFIXES,
    PatchTable,
    Prediction,
    SlideOutputs,
    TileScores,
    class_shares,
)
from slidewise.probes.predict.settings import Reading
from slidewise.probes.predict.slides import NothingToPredictError, SlideJob
from slidewise.probes.scoring.saved import SavedModel

FORMAT_VERSION = 1  # of a record


class PixelPredictor:
    """The `Predictor` for the models of `finetune`. Its arguments are those of `predict`."""

    def __init__(
        self,
        saved: SavedModel,
        inputs: Sequence[str | Path],
        out: Path,
        reading: Reading,
        runtime: Runtime,
        observer: Observer,
    ) -> None:
        self.model = _with_scale(TaskModel.rebuild(saved), reading).on(choose_device(runtime.device))
        accelerate(self.model)
        self.inputs = inputs
        self.out = out
        self.reading = reading
        self.runtime = runtime
        self.observer = observer
        self.outputs: Sequence[str] = (*SUFFIXES, RECORDS)
        self.columns: Sequence[str] = ["seen_in_training"]
        self.patches = PatchTable()
        self.warnings: list[str] = []

    def began_store(self) -> bool:
        """Never: these models store no features."""
        return False

    def predict(self, folder: PredictionFolder, reader: SlideReader) -> Iterator[Prediction]:
        """Predict each input that has no record yet. A classifier's patches share one table and one prediction."""
        is_classifier = self.model.spec.task == "classify"
        collected = collect_inputs(self.inputs, self.reading, self.out)
        for note in collected.notes:
            if is_classifier or note != summary(collected.sources):  # which says that patches are not rescaled
                self.observer.note(note)
        slides = [source for source in collected.sources if not source.patches]
        images = [
            Source(without_suffix(name), source.path / name, problem=source.problem)
            for source in collected.sources
            for name in source.patches
        ]
        self.patches.keep_earlier(self.out / PATCHES, (image.path for image in images))
        plain_images = {image.path for image in images}
        if not is_classifier:
            slides = with_unique_ids(slides + images)
            if self.reading.kind == "patches":  # which also applies to the images that a manifest lists
                plain_images |= {source.path for source in slides if source.path.suffix.lower() in PATCH_SUFFIXES}

        folder.start()
        threads = torch.get_num_threads()
        torch.set_num_threads(self.runtime.threads or threads)
        try:
            with exact_convolutions(self.model.device):
                if is_classifier and images:
                    yield from self._classify_patches(images, reader)
                for number, source in enumerate(slides):
                    self._position = (number, len(slides))
                    yield self._predict_slide(source, source.path in plain_images, reader)
        finally:
            torch.set_num_threads(threads)

    def earlier(self) -> Iterator[Prediction]:
        """The inputs that have a record."""
        for path in (self.out / RECORDS).rglob("[!.]*.json"):
            record = _read_record(path)
            if record:
                yield _recorded_prediction(record)

    def _predict_slide(self, source: Source, is_plain_image: bool, reader: SlideReader) -> Prediction:
        record_path = self.out / RECORDS / f"{source.id}.json"
        outputs = SlideOutputs(self.out, source.id, SUFFIXES)
        record: dict[str, Any] = {"format_version": FORMAT_VERSION, "slide_id": source.id, "patient_id": source.patient}
        try:
            record["read"] = self._identity(source, is_plain_image)
            earlier = _read_record(record_path)
            if earlier and earlier["read"] != record["read"]:
                if not self.reading.overwrite:
                    raise SlideError("it was predicted from another file, mask or scale; --overwrite replaces that")
            elif earlier and set(earlier["files"]) <= set(outputs.existing()):
                return _recorded_prediction(earlier | record)
        except SlideError as error:
            return Prediction(source.id, source.patient, "failed", str(error))

        remove(record_path)
        outputs.remove()
        try:
            with reader.open(*source.files) as slide:
                job = SlideJob(self.model, slide, source, self.reading.slide_mpp, is_plain_image, self._report_progress)
                totals = job.run(outputs)
            codes = [code_of(warning) for warning in job.warnings]
            record |= {"status": "done", "totals": totals, "doubts": job.warnings, "doubt_codes": codes}
        except NothingToPredictError as error:
            record |= {"status": "empty", "reason": str(error)}
        except SlideError as error:
            outputs.remove()
            return Prediction(source.id, source.patient, "failed", str(error))
        record["files"] = outputs.existing()
        write_atomically(record_path, json.dumps(record).encode())
        return _recorded_prediction(record)

    def _identity(self, source: Source, is_plain_image: bool) -> list[Any]:
        """All that decides an input's prediction, besides the model. The order is part of a record's format."""
        if source.problem:
            raise SlideError(source.problem)
        spec = self.model.spec
        files = [fingerprint(source), selection_fingerprint(source)]
        region_classes = source.regions.classes if source.regions else ()
        return [*files, source.mpp, self.reading.slide_mpp, is_plain_image, spec.mpp, spec.tile, *region_classes]

    def _report_progress(self, share: float) -> None:
        number, total = self._position
        self.observer.progress(0, number, total, (number + share) / total)

    def _classify_patches(self, images: list[Source], reader: SlideReader) -> list[Prediction]:
        """One prediction for all that were read, and one for each that was not."""
        spec = self.model.spec
        span_um = spec.mpp * spec.tile if spec.mpp and spec.tile else None
        read: list[Source] = []
        failed: list[Prediction] = []

        def patches() -> Iterator[np.ndarray]:
            for number, image in enumerate(images):
                self.observer.progress(number, 0, 1, number / len(images))
                try:
                    pixels = reader.worker.call(read_patch, image.path)
                    if span_um and self.reading.slide_mpp:
                        _check_span(pixels, self.reading.slide_mpp, span_um)
                except SlideError as error:
                    failed.append(Prediction(str(image.path), None, "failed", str(error)))
                else:
                    read.append(image)
                    yield pixels

        probabilities = classify_patches(self.model, patches())
        self.patches.add((image.path for image in read), TileScores.of_classes(probabilities, spec.classes))
        if not read:
            return failed
        warnings = []
        if span_um and not self.reading.slide_mpp:
            text = f"these hold only if each patch is {span_um:.4g} µm wide; --slide-mpp has that checked"
            warnings.append(Notice("unknown-scale", text))
        shares = class_shares(probabilities, spec.classes)
        fingerprints = [fingerprint(image) for image in read]
        return [Prediction(PATCHES, None, "done", None, shares, fingerprints, warnings), *failed]


def _with_scale(model: TaskModel, reading: Reading) -> TaskModel:
    """The user may say at what scale a model was trained, but only where the model does not know."""
    spec = model.spec
    if reading.weights:
        raise SlidewiseError("--weights does not apply to a `finetune` model.")
    if reading.tile and spec.task != "classify":
        raise SlidewiseError("--tile does not apply to a `finetune` model.")
    if spec.mpp and (reading.mpp not in (None, spec.mpp) or reading.tile not in (None, spec.tile)):
        tiles = f", on tiles of {spec.tile} px" if spec.tile else ""
        raise SlidewiseError(f"The model was fitted at {spec.mpp:g} µm/px{tiles}: leave out --mpp and --tile.")
    if spec.task == "classify" and not spec.mpp and bool(reading.mpp) != bool(reading.tile):
        raise SlidewiseError("Give both --mpp and --tile: the scale and the side of the patches that it learnt from.")
    model.spec = replace(spec, mpp=spec.mpp or reading.mpp, tile=spec.tile or reading.tile)
    return model


def _check_span(pixels: np.ndarray, mpp: float, span_um: float) -> None:
    """A patch is resized whole to the encoder's input, so the microns that it spans decide the scale."""
    height, width = (side * mpp for side in pixels.shape[:2])
    if max(height, width, span_um) > SAME_SIZE * min(height, width, span_um):
        raise SlideError(f"it spans {width:.4g} x {height:.4g} µm, and the model's patches {span_um:.4g}")


def _read_record(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(path.read_bytes())
        if record["format_version"] == FORMAT_VERSION:
            return record
    return None


def _recorded_prediction(record: dict[str, Any]) -> Prediction:
    texts = record.get("doubts", [])
    codes = record.get("doubt_codes") or map(code_of, texts)
    return Prediction(
        record["slide_id"],
        record["patient_id"],
        record["status"],
        record.get("reason"),
        record.get("totals", {}),
        fingerprints=record["read"][:1],
        warnings=list(map(Notice, codes, texts)),
    )
