"""A fine-tuning run between two steps, as one safetensors file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from slidewise.engine.core.atomic import atomic_file, remove, remove_abandoned
from slidewise.engine.core.errors import SlidewiseError, cause

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Validation:
    step: int
    loss: float  # the mean since the last one
    score: float
    threshold: float


@dataclass
class Progress:
    step: int = 0
    loss: float = 0.0  # summed since the last validation
    history: list[Validation] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights of `chosen`

    @property
    def chosen(self) -> Validation:
        """Of equals the latest, which has settled most."""
        return max(reversed(self.history), key=lambda each: each.score)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: dict[str, Any]  # the data, encoder and settings that it belongs to

    def stored_run(self) -> dict[str, Any] | None:
        return self._read(tensors=False)[0]["run"] if self.path.exists() else None

    def write(self, model: nn.Module, optimiser: torch.optim.Optimizer, progress: Progress) -> None:
        moments = {f"{n}/{key}": v for n, state in optimiser.state_dict()["state"].items() for key, v in state.items()}
        parts = {"model": model.state_dict(), "best": progress.best, "optimiser": moments}
        tensors = {f"{part}/{k}": v.cpu().contiguous() for part, values in parts.items() for k, v in values.items()}
        about = {"format_version": FORMAT_VERSION, "run": self.run, "step": progress.step, "loss": progress.loss}
        about["history"] = [asdict(each) for each in progress.history]
        with atomic_file(self.path) as file:
            file.write(save(tensors, {"slidewise": json.dumps(about)}))

    def resume(self, model: nn.Module, optimiser: torch.optim.Optimizer) -> Progress:
        remove_abandoned(self.path)
        if not self.path.exists():
            return Progress()
        about, parts = self._read(tensors=True)
        model.load_state_dict(parts["model"])
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in parts["optimiser"].items():
            number, key = name.split("/")
            # A fused step needs its moments laid out in memory as their weight is.
            laid_out = torch.empty_like(weights[int(number)]).copy_(tensor) if tensor.ndim else tensor
            state.setdefault(int(number), {})[key] = laid_out
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return Progress(about["step"], about["loss"], [Validation(**each) for each in about["history"]], parts["best"])

    def remove(self) -> None:
        remove(self.path)

    def _read(self, tensors: bool) -> tuple[dict[str, Any], dict[str, dict[str, Tensor]]]:
        parts: dict[str, dict[str, Tensor]] = {"model": {}, "best": {}, "optimiser": {}}
        try:
            with safe_open(self.path, "pt") as file:
                about = json.loads(file.metadata()["slidewise"])
                if about["format_version"] > FORMAT_VERSION or "run" not in about:
                    raise ValueError("it is from a newer Slidewise, or from another command")
                for name in file.keys() if tensors else ():
                    part, key = name.split("/", 1)
                    parts[part][key] = file.get_tensor(name)
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise SlidewiseError(f"{self.path} cannot be resumed: {cause(error)}. Delete it to start again.") from error
        return about, parts
