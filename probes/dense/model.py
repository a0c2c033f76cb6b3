"""An encoder with a task's head, and all that is needed to build it again without the encoder's own file."""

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
class Blueprint:
    task: TaskName
    classes: tuple[str, ...]
    preset: Preset  # with its width measured
    mpp: float | None  # None where the training images had no scale
    anchor_px: float = 0.0  # of a detector
    tile: int | None = None  # a classifier's patch, in pixels at `mpp`


class Model(nn.Module):
    def __init__(self, blueprint: Blueprint, encoder: nn.Module) -> None:
        super().__init__()
        self.blueprint, self.threshold = blueprint, 0.5
        preset, classes = blueprint.preset, len(blueprint.classes)
        self.network: nn.Module
        if blueprint.task == "classify":
            self.network = nn.Sequential(encoder, nn.Linear(preset.width, classes))
        elif blueprint.task == "detect":
            self.network = Detector(encoder, preset.name, classes, blueprint.anchor_px)
        else:
            self.network = UNet(encoder, preset.name)
        self.pretrained = set(encoder.parameters())
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.tensor(preset.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(preset.std).view(3, 1, 1), persistent=False)

    @classmethod
    def rebuild(cls, saved: SavedModel) -> Self:
        try:
            plan = saved.details["blueprint"]
            blueprint = Blueprint(**plan | {"classes": saved.classes, "preset": Preset(**plan["preset"])})
            if not timm.is_model(blueprint.preset.architecture):
                raise ValueError(f"timm has no {blueprint.preset.architecture}")
            with torch.random.fork_rng(devices=[]):
                model = cls(blueprint, add_pooling(build_backbone(blueprint.preset), blueprint.preset))
            model.load_state_dict(saved.tensors)
            model.threshold = float(saved.details["threshold"])
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise SlidewiseError(f"The model of {saved.encoder} cannot be built again: {cause(error)}.") from error
        return model.eval()

    def saved(self, encoder: str, **details: Any) -> SavedModel:
        details |= {"blueprint": asdict(self.blueprint), "threshold": self.threshold}
        return SavedModel(self.blueprint.task, encoder, self.blueprint.classes, self.state_dict(), details)

    def on(self, device: torch.device) -> Self:
        if device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # or its convolutions would predict no more finely than float16
        return self.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def put(self, values: np.ndarray) -> Tensor:
        return to_device(values, self.mean.device)

    def images(self, pixels: np.ndarray) -> Tensor:
        """(B, H, W, 3) uint8 -> (B, 3, H, W) in [0, 1]."""
        return self.put(pixels).permute(0, 3, 1, 2) / 255

    def forward(self, images: Tensor, *targets: Any) -> Any:
        images = (images - self.mean) / self.std
        if self.blueprint.task == "detect":  # which keeps its boxes out of mixed precision
            return self.network(images, *targets)
        with mixed_precision(self, images):
            return self.network(images)
