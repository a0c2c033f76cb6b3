"""TransMIL (Shao et al. 2021): two layers of Nyström attention over the tiles, laid out in a square."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as attend

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import matmul
from slidewise.probes.mil.network import HIDDEN, Network, Output
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.settings import Mil

HEADS = 8
LANDMARKS = 256
INVERSE_STEPS = 6
VALUE_KERNEL = 33
SCALE = (HIDDEN // HEADS) ** -0.5


def pseudo_inverse(matrices: Tensor) -> Tensor:
    """The pseudo-inverse of (B, n, n) matrices whose rows sum to 1, by the iteration of Xiong et al. 2021."""
    eye = torch.eye(matrices.shape[-1], device=matrices.device)
    inverse = matrices.mT / matrices.sum(-2).max()
    for _ in range(INVERSE_STEPS):
        near = matmul(matrices, inverse)
        inverse = matmul(inverse, 13 / 4 * eye - matmul(near, 15 / 4 * eye - matmul(near, 7 / 4 * eye - near / 4)))
    return inverse


def nystrom(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Nyström attention over (1, heads, n, d). Up to LANDMARKS tokens get exact attention, which is then cheaper."""
    if queries.shape[2] <= LANDMARKS:
        return attend(queries, keys, values)
    landmark_queries = queries.unflatten(2, (LANDMARKS, -1)).mean(3)
    landmark_keys = keys.unflatten(2, (LANDMARKS, -1)).mean(3)
    summary = attend(landmark_queries, keys, values)
    with torch.autocast(queries.device.type, enabled=False):  # the iteration needs float32
        kernel = (SCALE * landmark_queries[0].float() @ landmark_keys[0].float().mT).softmax(-1)
        summary = pseudo_inverse(kernel) @ summary.float()
    return attend(queries, landmark_keys, summary.to(values.dtype))


class NystromLayer(nn.Module):
    """One residual layer of attention, with a convolution over the values."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.project = Dense(HIDDEN, 3 * HIDDEN, bias=False)
        self.merge = Dense(HIDDEN, HIDDEN)
        self.local = nn.Conv2d(
            HEADS, HEADS, (VALUE_KERNEL, 1), padding=(VALUE_KERNEL // 2, 0), groups=HEADS, bias=False
        )

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """(n, HIDDEN), and the first token's exact attention to the others, (n - 1,), as the heads' mean."""
        padding = -len(tokens) % LANDMARKS if len(tokens) > LANDMARKS else 0
        padded = nn.functional.pad(self.norm(tokens), (0, 0, padding, 0))
        queries, keys, values = self.project(padded).view(1, len(padded), 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = nystrom(queries, keys, values) + self.local(values)
        with torch.no_grad():
            scores = SCALE * keys[0, :, padding + 1 :] @ queries[0, :, padding, :, None]
            class_attention = scores[..., 0].softmax(1).mean(0)
        return tokens + self.merge(mixed[0].transpose(0, 1).flatten(1))[padding:], class_attention


class TransMil(Network):
    """A class token that attends to the tiles, with convolutions as the position encoding between the two layers."""

    title = "TransMIL"
    lookahead_radam = True
    training_bytes = 80_000

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        self.embed = Dense(width, HIDDEN)
        self.class_token = nn.Parameter(torch.randn(1, HIDDEN))
        self.first = NystromLayer()
        self.second = NystromLayer()
        self.places = nn.ModuleList(nn.Conv2d(HIDDEN, HIDDEN, k, padding=k // 2, groups=HIDDEN) for k in (7, 5, 3))
        self.norm = nn.LayerNorm(HIDDEN)
        self.classify = nn.Linear(HIDDEN, outputs)

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        (hidden,) = self.each_tile(lambda rows, _: (self.embed(rows).relu_(),), bag)
        side = math.isqrt(len(bag) - 1) + 1
        repeated = side**2 - len(bag)
        with self.mixed_precision():
            tokens, _ = self.first(torch.cat([self.class_token, hidden, hidden[:repeated]]))
            grid = tokens[1:].view(1, side, side, HIDDEN).permute(0, 3, 1, 2)
            grid = sum((convolve(grid) for convolve in self.places), grid)
            tokens, class_attention = self.second(torch.cat([tokens[:1], grid[0].flatten(1).T]))
        logits = self.classify(self.norm(tokens[0].float()))
        attention = class_attention[: len(bag)].float()
        attention[:repeated] += class_attention[len(bag) :]
        return self.output(logits, attention[:, None], label)
