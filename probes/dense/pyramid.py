"""The feature maps of a hierarchical encoder, for inputs of any size."""

from typing import Any

import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.probes.dense.settings import STRIDE

STRIDES = (4, 8, 16, STRIDE)
TRIAL_PX = (2 * STRIDE, 3 * STRIDE)
SUITABLE = "Use a hierarchical encoder, such as resnet18, resnet50, swin-t or ctranspath."


def mixed_precision(module: nn.Module, images: Tensor) -> torch.autocast:
    """bfloat16 while training on a GPU. Predictions are float32 everywhere."""
    mixed = module.training and images.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(images.device.type, torch.bfloat16, enabled=mixed)


class Pyramid(nn.Module):
    """(B, 3, H, W) -> maps at `strides`, finest first. Each is normalised, as a Swin's stages differ widely in size."""

    def __init__(self, encoder: Any, name: str, finest: int) -> None:
        super().__init__()
        self.encoder = encoder
        stages = getattr(encoder, "feature_info", []) if hasattr(encoder, "forward_intermediates") else []
        last = {stage["reduction"]: index for index, stage in enumerate(stages)}
        if not set(STRIDES) <= last.keys():
            raise SlidewiseError(
                f"{name} gives no feature maps at strides 4, 8, 16 and 32, which detection and segmentation need: "
                f"a ViT has one resolution only. {SUITABLE}"
            )
        self.strides = [stride for stride in (2, *STRIDES) if stride >= finest and stride in last]
        self.indices = [last[stride] for stride in self.strides]
        for module in encoder.modules():  # Swin's windows stay as they were trained; only their masks follow the input
            for switch, value in (("strict_img_size", False), ("dynamic_mask", True)):
                if hasattr(module, switch):
                    setattr(module, switch, value)
        self.widths = self._measure_widths(name)
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, self.widths))

    def forward(self, images: Tensor) -> list[Tensor]:
        return [norm(level) for norm, level in zip(self.norms, self._maps(images), strict=True)]

    def _maps(self, images: Tensor) -> list[Tensor]:
        images = images.contiguous(memory_format=torch.channels_last)
        return self.encoder.forward_intermediates(images, indices=self.indices, intermediates_only=True)

    @torch.no_grad()
    def _measure_widths(self, name: str) -> list[int]:
        self.encoder.eval()
        try:
            maps = self._maps(torch.zeros(1, 3, *TRIAL_PX))
            if [level.shape[2:] for level in maps] != [tuple(px // by for px in TRIAL_PX) for by in self.strides]:
                raise ValueError("its feature maps do not halve evenly")
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise SlidewiseError(f"{name} does not take images of any size ({cause(error)}). {SUITABLE}") from error
        return [level.shape[1] for level in maps]
