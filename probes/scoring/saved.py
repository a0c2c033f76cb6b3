"""The one format of every saved model: RUN/models/<encoder>.safetensors, with what it is as JSON in its header."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from slidewise.engine.core.errors import SlidewiseError, cause, check_format, reading
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.tables import read_table
from slidewise.engine.encoders.snapshots import MAX_MARKS
from slidewise.engine.inputs.patients import patient_key
from slidewise.kernels.arrays import Array, is_tensor, library
from slidewise.probes.cohort.dataset import FittedOn

Task = Literal["linear", "mil", "classify", "detect", "segment"]

FORMAT_VERSION = 1
MODELS = "models"
SUFFIX = ".safetensors"
PATIENTS_SUFFIX = ".patients.json"
SPLIT_TABLES = ("splits.csv", "split.csv")  # of `mil` and of `finetune`
HEADER_KEY = "slidewise"
SEEN_PATCHES = "seen_patches"  # a key of `details`


@dataclass(frozen=True)
class SavedModel:
    """A trained model of any task: its tensors, and all that `predict` needs to apply it."""

    task: Task
    encoder: str  # its name in a store (`Encoder.name`), which names the file
    classes: tuple[str, ...]
    tensors: Mapping[str, Array] = field(repr=False)  # torch's, but `load_model` gives NumPy's for a linear probe
    details: dict[str, Any] = field(default_factory=dict)  # plain values: whatever the task needs to rebuild it
    fitted_on: FittedOn | None = None  # None for a model that holds its own encoder
    # The `patient_key` of whom it was trained on. They lie beside its file, so that sharing that shares no id.
    patients: frozenset[str] | None = field(default=None, repr=False)
    variant: str | None = None  # the MIL model's name, which is its folder in a run that compares several

    @property
    def file(self) -> str:
        """Its path in a run's folder."""
        return model_file(self.encoder, self.variant)

    def files(self) -> dict[str, bytes]:
        """Its file and its list of patients, by their paths in a run's folder."""
        files = {self.file: self.as_bytes()}
        if self.patients is not None:
            listed = {"format_version": FORMAT_VERSION, "patients": sorted(self.patients)}
            files[self.file.removesuffix(SUFFIX) + PATIENTS_SUFFIX] = json.dumps(listed).encode()
        return files

    def as_bytes(self) -> bytes:
        """The file's content, for a report that publishes it with its other files."""
        about: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "encoder": self.encoder,
            "classes": self.classes,
        }
        about |= {"details": self.details, "fitted_on": self.fitted_on and self.fitted_on.as_stored()}
        return _serialised(self.tensors, {HEADER_KEY: json.dumps(about, allow_nan=False)})


def _serialised(tensors: Mapping[str, Array], header: dict[str, str]) -> bytes:
    """The same values give the same bytes from either library."""
    if not any(map(is_tensor, tensors.values())):
        return safetensors.numpy.save(dict(tensors), header)
    from safetensors.torch import save

    return save({name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}, header)


def seen_patches(fingerprints: Iterable[str]) -> dict[str, str]:
    """The entry of `details` that lists the patches of training, as one text. A model of slides has no such entry."""
    text = "".join(sorted(set(fingerprints))[:MAX_MARKS])
    return {SEEN_PATCHES: text} if text else {}


def model_file(encoder: str, variant: str | None = None) -> str:
    """The path of an encoder's model in a run's folder."""
    return "/".join(filter(None, (MODELS, variant, encoder + SUFFIX)))


def saved_encoders(run: str | Path) -> list[str]:
    """The encoders that have a model in this run."""
    folder = user_path(run) / MODELS
    with reading(folder):
        return sorted(path.stem for path in folder.glob(f"[!.]*{SUFFIX}"))


def load_model(run_or_file: str | Path, encoder: str | None = None, model: str | None = None) -> SavedModel:
    """Read a saved model, with its tensors on the CPU.

    Args:
        run_or_file: The output folder of `probe linear`, `mil` or `finetune`, or one model's file.
        encoder: Whose model to read, where the run has several encoders.
        model: Which to read, where a run of `mil` compared several models.
    """
    path = _find(user_path(run_or_file), encoder, model)
    try:
        with safe_open(path, "np") as file:
            about = json.loads((file.metadata() or {})[HEADER_KEY])
            check_format(path, about["format_version"], FORMAT_VERSION)
        with safe_open(path, "np" if about["task"] == "linear" else "pt") as file:  # a probe does without torch
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
        fitted_on = about["fitted_on"] and FittedOn(**about["fitted_on"])
        classes = tuple(map(str, about["classes"]))
        saved = SavedModel(about["task"], about["encoder"], classes, tensors, dict(about["details"]), fitted_on)
    except (OSError, SafetensorError) as error:
        raise SlidewiseError(f"{path} cannot be read as a model: {cause(error)}.") from error
    except (KeyError, TypeError, ValueError) as error:
        raise SlidewiseError(f"{path} is not a model that `probe linear`, `mil` or `finetune` saved.") from error
    if saved.task not in get_args(Task):
        raise SlidewiseError(f"{path} holds a model for the task {saved.task!r}, which this Slidewise does not know.")
    broken = [name for name, tensor in tensors.items() if not library(tensor).isfinite(tensor).all()]
    if broken:
        raise SlidewiseError(f"{path} is damaged: {broken[0]} holds NaN or infinity.")
    return replace(saved, patients=_patients_of(path), variant=_variant(path))


def _find(path: Path, encoder: str | None, model: str | None) -> Path:
    with reading(path):
        if path.is_file():
            return path
        if not path.is_dir():
            raise SlidewiseError(f"{path} does not exist.")
        files = sorted(file for depth in ("", "[!.]*/") for file in path.glob(f"{MODELS}/{depth}[!.]*{SUFFIX}"))
    if not files:
        raise SlidewiseError(f"{path} holds no saved model. Give the --out of `probe linear`, `mil` or `finetune`.")
    found = [file for file in files if encoder in (None, file.stem) and model in (None, _variant(file))]
    if len(found) == 1:
        return found[0]
    encoders = ", ".join(dict.fromkeys(file.stem for file in files))
    models = ", ".join(dict.fromkeys(filter(None, map(_variant, files))))
    if encoder is not None and not any(file.stem == encoder for file in files):
        raise SlidewiseError(f"There is no model for {encoder!r}: {path} holds models for {encoders}.")
    if len({file.stem for file in found}) > 1:
        raise SlidewiseError(f"Name an encoder with --encoder: {path} holds models for {encoders}.")
    if not models:
        raise SlidewiseError(f"{path} did not compare several models: leave out --model.")
    raise SlidewiseError(f"{path} holds the models {models}: name one with --model, or give a file such as {files[0]}.")


def _variant(file: Path) -> str | None:
    return file.parent.name if file.parent.parent.name == MODELS and file.parent.name != MODELS else None


def _patients_of(file: Path) -> frozenset[str] | None:
    """From the list beside a model or, where its run has none, from the run's table of the split."""
    listed = file.with_name(file.name.removesuffix(SUFFIX) + PATIENTS_SUFFIX)
    with reading(listed):
        if listed.exists():
            try:
                return frozenset(json.loads(listed.read_bytes())["patients"])
            except (KeyError, TypeError, ValueError) as error:
                raise SlidewiseError(f"{listed} is damaged, so the model's training patients are not known.") from error
    if file.parent.name != MODELS:
        return None
    for name in SPLIT_TABLES:
        with suppress(SlidewiseError):
            table = read_table(file.parent.with_name(name), ["patient_id"])
            patient = table.find("patient_id")
            split = table.find("split")
            if patient and split:
                return frozenset(patient_key(row[patient]) for row in table if row[patient] and row[split] != "test")
    return None
