"""Mix int16 into a network that has been tuned for a CPU, in as many layers as keep it well inside the fidelity bound.

The layers are chosen on synthetic, seeded tiles, so that no slide's features depend on another's.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from slidewise.engine.encoders.cpu.int16_layers import in_int16
from slidewise.kernels import int16

CALIBRATION_TILES = 2
MIN_COSINE = 0.999995  # on those tiles. It is a twentieth of the error that the bound allows
Replacements = dict[nn.Module, nn.Module]  # by the layer whose place each takes


class Compared(nn.Module):
    """Runs a float32 layer, and notes how far its int16 form would have been off."""

    def __init__(self, exact: Any, rounded: nn.Module) -> None:
        super().__init__()
        self.exact = exact
        self.rounded = rounded
        self.error = 0.0  # the greatest so far, as a share of the output's length

    def forward(self, x: Tensor) -> Tensor:
        y = self.exact(x)
        error = (self.rounded(x) - y).norm() / y.norm()
        self.error = max(self.error, error.nan_to_num(0).item())
        return y

    def add_to(self, residual: Tensor, x: Tensor, *scale: Tensor) -> Tensor:
        """As the float32 layer's."""
        self(x)
        return self.exact.add_to(residual, x, *scale)


def with_layers(net: nn.Module, layers: Replacements) -> nn.Module:
    """A second network, with `layers` in the place of `net`'s own. The two share all their other weights."""
    if net in layers:
        return layers[net]
    twin = copy.copy(net)
    twin._modules = {name: None if part is None else with_layers(part, layers) for name, part in net._modules.items()}
    return twin


def _ever_fewer(net: nn.Module, layers: Replacements, inputs: Tensor) -> Iterator[Replacements]:
    """All the layers, and then all but the 1, 2, 4 and so on whose error on `inputs` is greatest."""
    yield layers
    compared = {layer: Compared(layer, rounded) for layer, rounded in layers.items()}
    with_layers(net, dict(compared))(inputs.clone())
    worst_first = sorted(layers, key=lambda layer: -compared[layer].error)
    left_out = 1
    while left_out < len(layers):
        yield {layer: layers[layer] for layer in worst_first[left_out:]}
        left_out *= 2


@torch.no_grad()
def mix_precisions(net: nn.Module, inputs: Tensor) -> nn.Module | None:
    """A faster twin of a network from `tune_for_cpu`, chosen on the calibration `inputs`; or None if it has none."""
    if not int16.is_faster():
        return None
    forms = {layer: in_int16(layer) for layer in net.modules()}
    layers = {layer: form for layer, form in forms.items() if form is not None}
    if not layers:
        return None
    expected = net(inputs.clone()).double()  # a user's network may write over its input
    with suppress(Exception):  # a user's network may also reach into its layers, and raise anything
        for chosen in _ever_fewer(net, layers, inputs):
            mixed = with_layers(net, chosen)
            if torch.cosine_similarity(mixed(inputs.clone()).double(), expected).min() >= MIN_COSINE:
                return mixed
    return None
