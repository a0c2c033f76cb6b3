"""The models by name, and the networks of a cross-validation as one saved model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.probes.mil.abmil import Abmil
from slidewise.probes.mil.clam import ClamMb, ClamSb
from slidewise.probes.mil.dsmil import Dsmil
from slidewise.probes.mil.mean import MeanPooling
from slidewise.probes.mil.network import Network
from slidewise.probes.mil.settings import Mil
from slidewise.probes.mil.transmil import TransMil
from slidewise.probes.scoring.saved import SavedModel

MODELS: dict[str, type[Network]] = {
    "clam-sb": ClamSb,
    "clam-mb": ClamMb,
    "abmil": Abmil,
    "dsmil": Dsmil,
    "transmil": TransMil,
    "mean": MeanPooling,
}


def build(width: int, classes: int, settings: Mil) -> Network:
    """A new network whose weights depend on the seed alone. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return MODELS[settings.model](width, classes, settings)


@dataclass(frozen=True)
class Ensemble:
    """One network for each fold."""

    networks: Sequence[Network]
    settings: Mil

    @classmethod
    def of(cls, saved: SavedModel, device: torch.device) -> Self:
        """The networks of a saved model, ready to predict on `device`."""
        try:
            settings = Mil(**saved.details["settings"])
            width = len(saved.tensors["0.centre"])
            folds = {name.partition(".")[0] for name in saved.tensors}
            networks = [build(width, len(saved.classes), settings).eval() for _ in folds]
            nn.ModuleList(networks).to(device).load_state_dict(saved.tensors)
        except (KeyError, TypeError, RuntimeError) as error:
            raise SlidewiseError(f"The saved MIL model of {saved.encoder} is damaged: {cause(error)}") from error
        return cls(networks, settings)

    def tensors(self) -> dict[str, Tensor]:
        """The weights of all networks, with each fold's number before their names."""
        return nn.ModuleList(self.networks).state_dict()

    @torch.no_grad()
    def __call__(self, bag: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The networks' mean (classes,) probabilities, and their mean (N, K) attention."""
        outputs = [network(bag) for network in self.networks]
        probabilities = torch.stack([output.logits.double().softmax(0) for output in outputs]).mean(0)
        attention = torch.stack([output.attention for output in outputs]).mean(0)
        return probabilities.cpu().numpy(), attention.cpu().numpy()
