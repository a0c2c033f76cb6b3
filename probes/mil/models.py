"""The models by name, and the networks of a cross-validation as one saved model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.probes.mil.abmil import Abmil
from slidewise.probes.mil.c2c import C2c
from slidewise.probes.mil.clam import ClamMb, ClamSb
from slidewise.probes.mil.cutoffs import CLASS_SHARES
from slidewise.probes.mil.dsmil import Dsmil
from slidewise.probes.mil.kernel_att import KernelAtt
from slidewise.probes.mil.mean import MeanPooling
from slidewise.probes.mil.milrnn import MilRnn
from slidewise.probes.mil.network import Network
from slidewise.probes.mil.objectives import OBJECTIVES
from slidewise.probes.mil.own import OwnNetwork, module_class
from slidewise.probes.mil.settings import OWN, Mil
from slidewise.probes.mil.transmil import TransMil
from slidewise.probes.scoring.saved import SavedModel

MODELS: dict[str, type[Network]] = {
    "clam-sb": ClamSb,
    "clam-mb": ClamMb,
    "abmil": Abmil,
    "dsmil": Dsmil,
    "transmil": TransMil,
    "mil-rnn": MilRnn,
    "c2c": C2c,
    "kernel-att": KernelAtt,
    "mean": MeanPooling,
}
LOGIT_OFFSETS = "logit_offsets"  # a key of a saved model's details: (folds, classes)
TRIAL_TOLERANCE = 5e-3  # of a logit: another device's rounding passes, and other code does not


def network_class(settings: Mil) -> type[Network]:
    """The class of the one model that `settings` names."""
    (model,) = settings.models
    return MODELS.get(model, OwnNetwork) if isinstance(model, str) else OwnNetwork


def build(width: int, classes: int, settings: Mil) -> Network:
    """A new network whose weights depend on the seed alone. The caller's random state is left as it was.

    Args:
        width: The number of features of a tile.
        classes: The number of classes, where the target has any.
        settings: Of one model.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return network_class(settings)(width, OBJECTIVES[settings.target].outputs or classes, settings)


@dataclass(frozen=True)
class Ensemble:
    """One network for each fold."""

    networks: Sequence[Network]
    settings: Mil

    @classmethod
    def of(cls, saved: SavedModel, device: torch.device, network: str | type | None = None) -> Self:
        """The networks of a saved model, ready to predict.

        Args:
            saved: The model.
            device: Where it will run.
            network: The user's own class, or `py:MODULE:CLASS`, if the model was trained with one.
        """
        try:
            stored = saved.details["settings"]
            settings = Mil(**stored | {"model": _permitted(stored["model"], network)})
            width = len(saved.tensors["0.centre"])
            folds = {name.partition(".")[0] for name in saved.tensors}
            networks = [build(width, len(saved.classes), settings).eval() for _ in folds]
            nn.ModuleList(networks).to(device).load_state_dict(saved.tensors)
            if CLASS_SHARES in saved.details:
                _restore_calibration(networks, saved)
            ensemble = cls(networks, settings)
            if network and not np.allclose(ensemble._trial(), saved.details["trial"], TRIAL_TOLERANCE, TRIAL_TOLERANCE):
                raise RuntimeError("with the same weights it gives other answers")
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            problem = "was trained with another network than the one given" if network else "is damaged"
            raise SlidewiseError(f"The saved MIL model of {saved.encoder} {problem}: {cause(error)}") from error
        return ensemble

    def tensors(self) -> dict[str, Tensor]:
        """The weights of all networks, with each fold's number before their names."""
        return nn.ModuleList(self.networks).state_dict()

    def details(self) -> dict[str, Any]:
        """The plain values that `of` needs besides the weights."""
        details: dict[str, Any] = {"settings": self.settings.as_stored()}
        if self.networks[0].objective.shares is not None:
            details[CLASS_SHARES] = [network.objective.shares for network in self.networks]
            details[LOGIT_OFFSETS] = [network.objective.offsets for network in self.networks]
        if isinstance(self.networks[0], OwnNetwork):
            details["trial"] = self._trial()
        return details

    @torch.no_grad()
    def __call__(self, bag: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The networks' mean answer, and their mean attention.

        The answer is (classes,) probabilities, or the (1,) value or risk. The attention is (N, 1), or (N, classes)
        where each class has its own.
        """
        outputs = [network(bag) for network in self.networks]
        answers = [each.objective.answers(output.logits) for each, output in zip(self.networks, outputs, strict=True)]
        answer = self.networks[0].objective.average(torch.stack(answers))
        attention = torch.stack([output.attention for output in outputs]).mean(0)
        if self.settings.target != "class":
            attention = attention.mean(1, keepdim=True)
        return answer.cpu().numpy(), attention.cpu().numpy()

    @torch.no_grad()
    def _trial(self) -> list[float]:
        """The logits and the attention of a user's own network on its made-up bag."""
        first = self.networks[0]
        assert isinstance(first, OwnNetwork)
        output = first.eval()(first.trial_bag())
        return torch.cat([output.logits, output.attention[:, 0]]).tolist()


def _restore_calibration(networks: Sequence[Network], saved: SavedModel) -> None:
    shares = np.array(saved.details[CLASS_SHARES], float)
    offsets = np.array(saved.details[LOGIT_OFFSETS], float)
    is_whole = shares.shape == offsets.shape == (len(networks), len(saved.classes))
    if not (is_whole and (shares > 0).all() and np.isfinite(shares + offsets).all()):
        raise ValueError("it does not give each class's share and offset in each fold")
    for fold, network in enumerate(networks):
        network.objective.shares = shares[fold].tolist()
        network.objective.offsets = offsets[fold].tolist()


def _permitted(stored: str, network: str | type | None) -> str | type:
    """The model to build. What a file names is never imported."""
    if not stored.startswith(OWN):
        if network:
            raise SlidewiseError(f"This is a {stored} model, which needs no --network.")
        return stored
    if not network:
        raise SlidewiseError(
            f"This model was trained with its author's own network, {stored}, whose code is not in the file and is "
            "never run unasked. If you have that code and trust it, give `predict` --network py:MODULE:CLASS, or in "
            "Python network=TheClass."
        )
    return module_class(network)
