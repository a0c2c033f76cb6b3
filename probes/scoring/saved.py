"""The one format of every saved model: RUN/models/<encoder>.safetensors, with what it is as JSON in its header."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError, cause, check_format, reading
from slidewise.engine.core.paths import user_path
from slidewise.probes.cohort.dataset import FittedOn

Task = Literal["linear", "mil", "classify", "detect", "segment"]

FORMAT_VERSION = 1
MODELS = "models"
SUFFIX = ".safetensors"
HEADER_KEY = "slidewise"


@dataclass(frozen=True)
class SavedModel:
    """A trained model of any task: its tensors, and all that `predict` needs to apply it."""

    task: Task
    encoder: str  # its name in a store (`Encoder.name`), which names the file
    classes: tuple[str, ...]
    tensors: Mapping[str, Tensor] = field(repr=False)
    details: dict[str, Any] = field(default_factory=dict)  # plain values: whatever the task needs to rebuild it
    fitted_on: FittedOn | None = None  # None for a model that holds its own encoder

    @property
    def file(self) -> str:
        """Its path in a run's folder."""
        return model_file(self.encoder)

    def as_bytes(self) -> bytes:
        """The file's content, for a report that publishes it with its other files."""
        about: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "task": self.task,
            "encoder": self.encoder,
            "classes": self.classes,
        }
        about |= {"details": self.details, "fitted_on": self.fitted_on and self.fitted_on.as_stored()}
        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in self.tensors.items()}
        return save(tensors, {HEADER_KEY: json.dumps(about, allow_nan=False)})


def model_file(encoder: str) -> str:
    """The path of an encoder's model in a run's folder."""
    return f"{MODELS}/{encoder}{SUFFIX}"


def saved_encoders(run: str | Path) -> list[str]:
    """The encoders that have a model in this run."""
    folder = user_path(run) / MODELS
    with reading(folder):
        return sorted(path.stem for path in folder.glob(f"[!.]*{SUFFIX}"))


def load_model(run_or_file: str | Path, encoder: str | None = None) -> SavedModel:
    """Read a saved model, with its tensors on the CPU.

    Args:
        run_or_file: The output folder of `probe linear`, `mil` or `finetune`, or one model's file.
        encoder: Whose model to read, where the run has several.
    """
    path = _find(user_path(run_or_file), encoder)
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {})[HEADER_KEY])
            check_format(path, about["format_version"], FORMAT_VERSION)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
        fitted_on = about["fitted_on"] and FittedOn(**about["fitted_on"])
        classes = tuple(map(str, about["classes"]))
        model = SavedModel(about["task"], about["encoder"], classes, tensors, dict(about["details"]), fitted_on)
    except (OSError, SafetensorError) as error:
        raise SlidewiseError(f"{path} cannot be read as a model: {cause(error)}.") from error
    except (KeyError, TypeError, ValueError) as error:
        raise SlidewiseError(f"{path} is not a model that `probe linear`, `mil` or `finetune` saved.") from error
    if model.task not in get_args(Task):
        raise SlidewiseError(f"{path} holds a model for the task {model.task!r}, which this Slidewise does not know.")
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise SlidewiseError(f"{path} is damaged: {broken[0]} holds NaN or infinity.")
    return model


def _find(path: Path, encoder: str | None) -> Path:
    with reading(path):
        if path.is_file():
            return path
        if not path.is_dir():
            raise SlidewiseError(f"{path} does not exist.")
    encoders = saved_encoders(path)
    if not encoders:
        raise SlidewiseError(f"{path} holds no saved model. Give the --out of `probe linear`, `mil` or `finetune`.")
    if encoder in encoders or (encoder is None and len(encoders) == 1):
        return path / model_file(encoder or encoders[0])
    asked = "Name an encoder with --encoder" if encoder is None else f"There is no model for {encoder!r}"
    raise SlidewiseError(f"{asked}: {path} holds models for {', '.join(encoders)}.")
