"""What every MIL model is: a function from a bag of tiles to logits, attention and a loss."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.utils.checkpoint import checkpoint

from slidewise.probes.mil.objectives import OBJECTIVES, Classes, Label
from slidewise.probes.mil.settings import Mil

HIDDEN = 512
BLOCK_ROWS = {"cpu": 1024, "cuda": 1 << 16}  # on a CPU, a block's activations stay in the cache
KEPT_ROWS = {"cpu": 1 << 15, "cuda": 1 << 18}  # a larger bag's are computed again for the backward pass
ROW_STEP = 16  # oneDNN compiles and keeps a kernel for every shape, so few are used

PerTile = Callable[[Tensor, Generator | None], tuple[Tensor, ...]]


class Output(NamedTuple):
    """What a network says about one bag."""

    logits: Tensor  # (outputs,), which the objective turns into the bag's answer
    attention: Tensor  # (N, 1) or (N, outputs); each column sums to 1
    loss: Tensor | None = None  # where a label was given


class Network(nn.Module):
    """The base of every MIL model. Call it with a bag's (N, width) stored features and, to train, the bag's label.

    Args:
        width: The number of features of a tile.
        outputs: One for each class, one for a value, or one for each bin of survival time.
        settings: The run's settings, whose target decides the loss, and whose seed the dropout.
    """

    title: str
    learning_rate: float = 2e-4
    lookahead_radam: bool = False  # else Adam
    attends: bool = True
    attends_by_class: bool = False
    training_bytes: int = 8192  # of working memory for each tile

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.objective = OBJECTIVES[settings.target]()
        self.seeds = random.Random(settings.seed)  # of dropout; each fold has its own, so folds can share a process

    def output(self, logits: Tensor, attention: Tensor, label: Label) -> Output:
        """With the target's own loss, where there is a label."""
        return Output(logits, attention, None if label is None else self.objective.loss(logits, label))

    def loss_of_each_output(self, scores: Tensor, label: Label) -> Tensor:
        """The mean loss of (..., outputs) scores that do not compete, so each class is a yes or a no of its own."""
        if not isinstance(self.objective, Classes):
            return self.objective.loss(scores, label).mean()
        truth = (torch.arange(scores.shape[-1], device=scores.device) == label).float().expand_as(scores)
        return nn.functional.binary_cross_entropy_with_logits(scores, truth)

    def standardised(self, rows: Tensor) -> Tensor:
        """Features with the mean of the training bags subtracted, divided by their standard deviation."""
        return (rows - self.centre).mul_(self.scale)

    def mixed_precision(self) -> torch.autocast:
        """bfloat16 while training on a GPU. Every score is computed in float32."""
        return torch.autocast(self.centre.device.type, torch.bfloat16, self.training and self.centre.is_cuda)

    def each_tile(self, function: PerTile, bag: Tensor) -> tuple[Tensor, ...]:
        """Apply `function` to the standardised tiles, block by block. It gets a source of noise while training."""

        def on_block(block: Tensor, seed: int | None) -> tuple[Tensor, ...]:
            noise = None if seed is None else Generator(bag.device).manual_seed(seed)
            rows = self.standardised(block)
            padding = 0 if bag.is_cuda else -len(block) % ROW_STEP
            if padding:
                rows = nn.functional.pad(rows, (0, 0, 0, padding))
            with self.mixed_precision():
                outputs = function(rows, noise)
            if padding:
                outputs = tuple(output[: len(block)] for output in outputs)
            return tuple(output.float() for output in outputs)

        blocks = bag.split(BLOCK_ROWS[bag.device.type])
        seeds = [self.seeds.getrandbits(32) if self.training else None for _ in blocks]
        if torch.is_grad_enabled() and len(bag) > KEPT_ROWS[bag.device.type]:
            found = [
                checkpoint(on_block, block, seed, use_reentrant=False, preserve_rng_state=False)
                for block, seed in zip(blocks, seeds, strict=True)
            ]
        else:
            found = list(map(on_block, blocks, seeds))
        if len(found) == 1:
            return found[0]
        return tuple(torch.cat(parts) for parts in zip(*found, strict=True))


def softmax_over_tiles(scores: Tensor) -> Tensor:
    """The softmax of each column of (N, K). Along the last axis it is quicker, and sums more exactly."""
    return scores.T.softmax(1).T
