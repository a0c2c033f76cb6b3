"""Build a preset's network, and fill it with seeded random weights on request."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from timm.layers import SwiGLUPacked
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders import heads
from slidewise.engine.encoders.presets import Preset


class Wrapper(nn.Module):
    """Turns a backbone's output into one vector a tile. It has no weights of its own, so snapshots leave it out."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone


class ClassAndMean(Wrapper):
    """A vision transformer's class token beside the mean of its patch tokens, registers left out."""

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, S, S) -> (B, 2 × token width)."""
        tokens = self.backbone.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, self.backbone.num_prefix_tokens :].mean(1)], dim=1)


class _SkipInitialisation(TorchFunctionMode):
    """Leave weight matrices unfilled. Unlike the meta device, this computes the buffers that no checkpoint holds."""

    STEPS = frozenset({"kaiming_uniform_", "normal_", "uniform_", "erfinv_", "mul_", "add_", "clamp_"})

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if getattr(func, "__name__", "") in self.STEPS and isinstance(target, nn.Parameter) and target.ndim > 1:
            return target
        return func(*args, **kwargs)


def build_backbone(preset: Preset) -> Any:
    """The timm model without a classifier. Its weights are arbitrary memory until they are loaded or randomised."""
    options = dict(preset.options)
    projection = options.pop("projection", None)
    if "norm_eps" in options:
        options["norm_layer"] = partial(nn.LayerNorm, eps=options.pop("norm_eps"))
    if preset.variant == "swiglu":
        options.update(mlp_layer=SwiGLUPacked, act_layer=nn.SiLU)
    with torch.random.fork_rng(devices=[]), _SkipInitialisation():
        torch.default_generator.manual_seed(0)
        try:
            # Naming `pretrained` and `checkpoint_path` stops options from a hub configuration from setting them.
            backbone: Any = timm.create_model(
                preset.architecture, pretrained=False, checkpoint_path=None, num_classes=0, **options
            )
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise SlidewiseError(f"timm cannot build {preset.network}: {error}") from error
        if projection:
            backbone.head = nn.Linear(backbone.embed_dim, projection, bias=False)
        return _as_variant(backbone, preset.variant)


def _as_variant(backbone: Any, variant: str) -> nn.Module:
    match variant:
        case "conv-stem":
            backbone.patch_embed.proj = _conv_stem(backbone.embed_dim)
        case "three-stages":
            backbone.layer4 = nn.Sequential()
            backbone.feature_info.pop()
        case "conch":
            return heads.Conch(backbone, 512, bias=True)
        case "conch-1.5":
            return heads.Conch(backbone, 768, bias=False)
        case "keep":
            return heads.Keep(backbone)
        case "mettle":
            return heads.Mettle(backbone)
    return backbone


def add_pooling(backbone: nn.Module, preset: Preset) -> nn.Module:
    """The whole encoder, (B, 3, S, S) -> (B, D): the backbone itself unless the preset pools in its own way."""
    return ClassAndMean(backbone) if preset.pooling == "class+mean" else backbone


@torch.no_grad()
def randomise(backbone: nn.Module) -> None:
    """Draw weights under which every layer counts and activations keep their scale.

    Only uniform draws and exactly rounded arithmetic are used, so every machine gets the same bits.
    """
    generator = torch.Generator().manual_seed(0)
    statistics = [item for item in backbone.named_buffers() if item[0].endswith(("running_mean", "running_var"))]
    for name, tensor in sorted([*backbone.named_parameters(), *statistics], key=lambda item: item[0]):
        centre, spread = _distribution(name, tensor)
        tensor.copy_(torch.rand(tensor.shape, generator=generator).sub_(0.5).mul_(2 * spread).add_(centre))


def _distribution(name: str, tensor: Tensor) -> tuple[float, float]:
    """The centre and half-width of a tensor's uniform distribution."""
    if tensor.ndim > 1 and name.endswith("weight"):
        gain = 2 if tensor.ndim == 4 else 1  # Convolutions feed a rectifier.
        return 0.0, (3 * gain / tensor[0].numel()) ** 0.5
    if tensor.ndim == 1 and not name.endswith(("bias", "running_mean")):
        # A scale that timm starts near zero closes a residual branch: open it, but not so far that depth overflows.
        scale = 0.25 if tensor.abs().max() < 0.25 else 1.0
        return scale, 0.2 * scale
    return 0.0, 0.05


def _conv_stem(width: int) -> nn.Sequential:
    """CTransPath's patch projection (Wang et al. 2022), (B, 3, S, S) -> (B, width, S/4, S/4)."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, width // 8), (width // 8, width // 4)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width // 4, width, 1))
