"""TransMIL (Shao et al. 2021): two layers of Nyström attention over the tiles, laid out in a square."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as attend

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import matmul
from slidewise.probes.mil.network import HIDDEN, Network, Output, cross_entropy
from slidewise.probes.mil.settings import Mil

HEADS, LANDMARKS, INVERSE_STEPS, VALUE_KERNEL = 8, 256, 6, 33
SCALE = (HIDDEN // HEADS) ** -0.5


def pseudo_inverse(matrices: Tensor) -> Tensor:
    """Of (B, n, n) rows that sum to 1, by the iteration of Xiong et al. 2021."""
    eye = torch.eye(matrices.shape[-1], device=matrices.device)
    inverse = matrices.mT / matrices.sum(-2).max()
    for _ in range(INVERSE_STEPS):
        near = matmul(matrices, inverse)
        inverse = matmul(inverse, 13 / 4 * eye - matmul(near, 15 / 4 * eye - matmul(near, 7 / 4 * eye - near / 4)))
    return inverse


def nystrom(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is (1, heads, n, d). Up to LANDMARKS tokens get exact attention, which is then also the cheaper."""
    if queries.shape[2] <= LANDMARKS:
        return attend(queries, keys, values)
    few_queries, few_keys = (each.unflatten(2, (LANDMARKS, -1)).mean(3) for each in (queries, keys))
    summary = attend(few_queries, keys, values)
    with torch.autocast(queries.device.type, enabled=False):  # the iteration needs float32
        among_few = (SCALE * few_queries[0].float() @ few_keys[0].float().mT).softmax(-1)
        summary = pseudo_inverse(among_few) @ summary.float()
    return attend(queries, few_keys, summary.to(values.dtype))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.project, self.merge = Dense(HIDDEN, 3 * HIDDEN, bias=False), Dense(HIDDEN, HIDDEN)
        self.local = nn.Conv2d(
            HEADS, HEADS, (VALUE_KERNEL, 1), padding=(VALUE_KERNEL // 2, 0), groups=HEADS, bias=False
        )

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """(n, HIDDEN), and the first token's exact attention to the others, (n - 1,), as the heads' mean."""
        spare = -len(tokens) % LANDMARKS if len(tokens) > LANDMARKS else 0
        padded = nn.functional.pad(self.norm(tokens), (0, 0, spare, 0))
        queries, keys, values = self.project(padded).view(1, len(padded), 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = nystrom(queries, keys, values) + self.local(values)
        with torch.no_grad():
            looks = (SCALE * keys[0, :, spare + 1 :] @ queries[0, :, spare, :, None])[..., 0].softmax(1).mean(0)
        return tokens + self.merge(mixed[0].transpose(0, 1).flatten(1))[spare:], looks


class TransMil(Network):
    title = "TransMIL"
    lookahead_radam = True
    training_bytes = 80_000

    def __init__(self, width: int, classes: int, settings: Mil) -> None:
        super().__init__(width, classes, settings)
        self.embed, self.class_token = Dense(width, HIDDEN), nn.Parameter(torch.randn(1, HIDDEN))
        self.first, self.second = Layer(), Layer()
        self.places = nn.ModuleList(nn.Conv2d(HIDDEN, HIDDEN, k, padding=k // 2, groups=HIDDEN) for k in (7, 5, 3))
        self.norm, self.classify = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, classes)

    def forward(self, bag: Tensor, label: int | None = None) -> Output:
        (hidden,) = self.each_tile(lambda rows, _: (self.embed(rows).relu_(),), bag)
        side = math.isqrt(len(bag) - 1) + 1
        repeated = side**2 - len(bag)
        with self.mixed_precision():
            tokens, _ = self.first(torch.cat([self.class_token, hidden, hidden[:repeated]]))
            grid = tokens[1:].view(1, side, side, HIDDEN).permute(0, 3, 1, 2)
            grid = sum((convolve(grid) for convolve in self.places), grid)
            tokens, looks = self.second(torch.cat([tokens[:1], grid[0].flatten(1).T]))
        logits = self.classify(self.norm(tokens[0].float()))
        attention = looks[: len(bag)].float()
        attention[:repeated] += looks[len(bag) :]
        return Output(logits, attention[:, None], cross_entropy(logits, label))
