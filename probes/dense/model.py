"""An encoder with a task's head, and all that is needed to build it again without the encoder's own file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import timm
import torch
from torch import Tensor, nn

from slidewise.engine.core.devices import to_device
from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.encoders.networks import add_pooling, build_backbone
from slidewise.engine.encoders.presets import Preset
from slidewise.probes.dense.detector import Detector
from slidewise.probes.dense.pyramid import mixed_precision
from slidewise.probes.dense.settings import TaskName
from slidewise.probes.dense.unet import UNet
from slidewise.probes.scoring.saved import SavedModel


@dataclass(frozen=True)
class ModelSpec:
    """What a `TaskModel` is built from. Its fields are stored in a saved model, under the key `blueprint`."""

    task: TaskName
    classes: tuple[str, ...]
    preset: Preset  # with its width measured
    mpp: float | None  # None where the training images had no scale
    anchor_px: float = 0.0  # of a detector
    tile: int | None = None  # a classifier's patch, in pixels at `mpp`


class TaskModel(nn.Module):
    """An encoder with the head of a classifier, a detector or a segmenter. It takes images with values in [0, 1].

    Args:
        spec: The task, the classes and the scale.
        encoder: The network to start from.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec, encoder: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.threshold = 0.5  # the least score of a detection
        preset = spec.preset
        self.network: nn.Module
        if spec.task == "classify":
            self.network = nn.Sequential(encoder, nn.Linear(preset.width, len(spec.classes)))
        elif spec.task == "detect":
            self.network = Detector(encoder, preset.name, len(spec.classes), spec.anchor_px)
        else:
            self.network = UNet(encoder, preset.name)
        self.pretrained = set(encoder.parameters())
        self.register_buffer("mean", torch.tensor(preset.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(preset.std).view(3, 1, 1), persistent=False)

    @classmethod
    def rebuild(cls, saved: SavedModel) -> Self:
        """The model that was saved, on the CPU and ready to predict."""
        try:
            stored = saved.details["blueprint"]
            spec = ModelSpec(**stored | {"classes": saved.classes, "preset": Preset(**stored["preset"])})
            if not timm.is_model(spec.preset.architecture):
                raise ValueError(f"timm has no {spec.preset.architecture}")
            with torch.random.fork_rng(devices=[]):
                model = cls(spec, add_pooling(build_backbone(spec.preset), spec.preset))
            model.load_state_dict(saved.tensors)
            model.threshold = float(saved.details["threshold"])
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise SlidewiseError(f"The model of {saved.encoder} cannot be built again: {cause(error)}.") from error
        return model.eval()

    def saved(self, encoder: str, **details: Any) -> SavedModel:
        """The model in the form that is saved, under the name `encoder` and with these other plain values."""
        details |= {"blueprint": asdict(self.spec), "threshold": self.threshold}
        return SavedModel(self.spec.task, encoder, self.spec.classes, self.state_dict(), details)

    @property
    def device(self) -> torch.device:
        """Where the model's weights are."""
        return self.mean.device

    def on(self, device: torch.device) -> Self:
        """Move the model to a device, in the memory layout in which convolutions are fastest."""
        return self.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def tensor(self, values: np.ndarray) -> Tensor:
        """An array as a tensor on the model's device."""
        return to_device(values, self.device)

    def images(self, pixels: np.ndarray) -> Tensor:
        """(B, H, W, 3) uint8 pixels as the (B, 3, H, W) input of `forward`."""
        return self.tensor(pixels).permute(0, 3, 1, 2) / 255

    def forward(self, images: Tensor, *targets: Any) -> Any:
        images = (images - self.mean) / self.std
        if self.spec.task == "detect":  # which keeps its boxes out of mixed precision
            return self.network(images, *targets)
        with mixed_precision(self, images):
            return self.network(images)


@contextmanager
def exact_convolutions(device: torch.device) -> Iterator[None]:
    """Turn off a GPU's TF32 convolutions for a while: they predict no more finely than float16."""
    if device.type != "cuda":
        yield
        return
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed
