"""A user's own torch module as a MIL model. Its code is imported only when the user names it, never for a file."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.encoders.user_code import import_function
from slidewise.probes.mil.network import Network, Output
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.settings import OWN_FORM, Mil, model_name

TRIAL_TILES = 37
RANDOM_STATE = threading.Lock()  # torch has one for all threads, and `nn.Dropout` draws from it


def module_class(model: str | type) -> type[nn.Module]:
    """The class itself, or the one that `py:MODULE:CLASS` names."""
    found: Any = model
    if isinstance(model, str):
        if not OWN_FORM.fullmatch(model):
            raise SlidewiseError(f"A network of your own is named as py:MODULE:CLASS, not as {model!r}.")
        found = import_function(model)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise SlidewiseError(f"{model_name(model)} is not a subclass of torch.nn.Module.")
    return found


class OwnNetwork(Network):
    """Standardises the bag, calls the user's module, and adds the target's loss.

    The module is made as `Class(width, outputs)` and called with one bag's (N, width) features. It returns the
    (outputs,) logits, or those and the tiles' attention weights.
    """

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        (model,) = settings.models
        self.title = model_name(model)
        self.outputs = outputs
        kind = module_class(model)
        try:
            self.module = kind(width, outputs).eval()
            with torch.no_grad():
                _, weights = self._call(self.trial_bag())
        except SlidewiseError:
            raise
        except Exception as error:  # the user's code may raise anything
            raise SlidewiseError(
                f"{self.title} must be made as {self.title}({width}, {outputs}), and then take a bag of "
                f"(tiles, {width}) features. That failed: {cause(error)}."
            ) from error
        self.attends = weights is not None
        self.attends_by_class = weights is not None and weights.shape[1] > 1

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        rows = self.standardised(bag)
        seed = self.seeds.getrandbits(32) if self.training else 0
        with RANDOM_STATE, torch.random.fork_rng(devices=[bag.device] if bag.is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if bag.is_cuda:
                torch.cuda.manual_seed(seed)
            logits, weights = self._call(rows)
        if weights is None:
            weights = bag.new_ones(len(bag), 1)
        return self.output(logits, weights / weights.sum(0).clamp(min=1e-30), label)

    def trial_bag(self) -> Tensor:
        """Made-up features that are the same on every machine, by which changed code is recognised."""
        phases = torch.arange(TRIAL_TILES * len(self.centre), dtype=torch.float64).view(TRIAL_TILES, -1)
        return phases.square().sin().float().to(self.centre.device) / self.scale + self.centre

    def _call(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """(outputs,) logits, and (N, 1) or (N, outputs) weights if the module gives any."""
        returned = self.module(rows)
        parts = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not 1 <= len(parts) <= 2 or not all(isinstance(part, Tensor) for part in parts):
            raise SlidewiseError(f"{self.title} must return a tensor of logits, or that and a tensor of attention.")
        logits = parts[0]
        if logits.numel() != self.outputs:
            raise SlidewiseError(f"{self.title} must return {self.outputs} logits a bag, not {tuple(logits.shape)}.")
        if len(parts) == 1:
            return logits.flatten().float(), None
        weights = parts[1].detach().float()
        if weights.numel() == len(rows):
            weights = weights.reshape(-1, 1)
        elif weights.shape != (len(rows), self.outputs):
            raise SlidewiseError(
                f"The attention of {self.title} must be (tiles,) or (tiles, {self.outputs}), and for {len(rows):,} "
                f"tiles it is {tuple(weights.shape)}."
            )
        if not self.module.training and (weights < 0).any():
            raise SlidewiseError(f"The attention of {self.title} is negative: return the weights after their softmax.")
        return logits.flatten().float(), weights
