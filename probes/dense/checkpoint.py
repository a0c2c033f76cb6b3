"""What a fine-tuning run keeps between two steps, and how the checkpoint of version 0.2.0 is read."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from slidewise.engine.core.atomic import remove
from slidewise.engine.core.checkpoint import Checkpoint
from slidewise.engine.core.errors import SlidewiseError, cause, check_format

CHECKPOINT = "checkpoint.pt"
RELEASED_CHECKPOINT = "checkpoint.safetensors"
SAVE_EVERY_S = 120


@dataclass(frozen=True)
class Validation:
    """One scoring of the validation images."""

    step: int
    loss: float  # the mean training loss since the last validation
    score: float
    threshold: float


@dataclass
class TuningProgress:
    """How far a run has come."""

    step: int = 0
    loss: float = 0.0  # summed since the last validation
    history: list[Validation] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights of `chosen`

    @property
    def chosen(self) -> Validation:
        """The validation with the best score. Of equal ones it is the latest, whose weights have settled most."""
        return max(reversed(self.history), key=lambda each: each.score)


class TuningCheckpoint(Checkpoint):
    """The checkpoint in a fine-tuning run's folder.

    Args:
        folder: The run's folder.
        run: The data, encoder and settings of this run. Another run's checkpoint is not resumed.
    """

    def __init__(self, folder: Path, run: dict[str, Any]) -> None:
        super().__init__(folder / CHECKPOINT, SAVE_EVERY_S)
        self.run = run
        self._released = folder / RELEASED_CHECKPOINT

    def exists(self) -> bool:
        """Whether the folder holds a checkpoint, of this run or of another."""
        return self.path.exists() or self._released.exists()

    def write(self, model: nn.Module, optimiser: torch.optim.Optimizer, progress: TuningProgress) -> None:
        """Save the run as it is now."""
        state = {"run": self.run, "model": model.state_dict(), "optimiser": optimiser.state_dict()["state"]}
        state |= vars(progress)
        state["history"] = [asdict(each) for each in progress.history]
        self.save(state)
        remove(self._released)

    def resume(self, model: nn.Module, optimiser: torch.optim.Optimizer) -> TuningProgress:
        """Load this run's saved weights and moments, if it has any, and return its progress."""
        state = self.load() or read_released_checkpoint(self._released)
        if state is None or state["run"] != self.run:
            return TuningProgress()
        model.load_state_dict(state["model"])
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        for number, moments in state["optimiser"].items():
            for key, tensor in moments.items():
                if tensor.ndim:  # a fused step needs its moments laid out in memory as their weight is
                    moments[key] = torch.empty_like(weights[number]).copy_(tensor)
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state["optimiser"]})
        history = [Validation(**each) for each in state["history"]]
        return TuningProgress(state["step"], state["loss"], history, state["best"])

    def remove(self) -> None:
        super().remove()
        remove(self._released)


def read_released_checkpoint(path: Path) -> dict[str, Any] | None:
    """The state in a checkpoint of version 0.2.0, in the form that `TuningCheckpoint.write` saves. None if absent."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["slidewise"])
            check_format(path, about["format_version"], 1)
            state = {key: about[key] for key in ("run", "step", "loss", "history")}
            state |= {"model": {}, "best": {}, "optimiser": {}}
            for name in file.keys():  # noqa: SIM118 - it is no dict
                part, key = name.split("/", 1)
                if part == "optimiser":
                    number, moment = key.split("/")
                    state[part].setdefault(int(number), {})[moment] = file.get_tensor(name)
                else:
                    state[part][key] = file.get_tensor(name)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SlidewiseError(f"{path} cannot be resumed: {cause(error)}. Delete it to start again.") from error
    return state
