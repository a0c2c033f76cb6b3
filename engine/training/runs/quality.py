"""Measures of features that need no held-out data: their effective rank, and their nearest neighbours' classes."""

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from slidewise.kernels.topk import top_k

CONFIDENCE = 0.95
# Two tiles or slides are often each other's nearest neighbours, and are then right or wrong together.
MUTUAL_VARIANCE = 2


def effective_rank(features: Tensor) -> float:
    """RankMe (Garrido et al. 2023) of (n, D) features: from 1, when all lie on one line, up to min(n, D)."""
    rows = features.double()
    gram = rows.T @ rows if len(rows) > rows.shape[1] else rows @ rows.T
    singular_values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    shares = torch.nn.functional.normalize(singular_values, p=1, dim=0)
    return float(torch.special.entr(shares).sum().exp())


def neighbour_hits(features: Tensor, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(n,) bool: whether each row has the label of the row of another group that is nearest to it by cosine."""
    own = torch.from_numpy(groups)
    nearest = top_k(features, features, 1, (own, own), backend="torch").indices[:, 0]
    return labels[nearest.numpy()] == labels


def noise_margin(before: np.ndarray, after: np.ndarray, groups: np.ndarray) -> float:
    """Half the width of the confidence interval of a change in accuracy, from the same tiles' hits before and after.

    A group's tiles count as one piece of evidence: this is the cluster-robust error of the mean difference.
    """
    changes = after.astype(float) - before
    sums = np.bincount(groups, changes - changes.mean())
    count = len(sums)
    variance = MUTUAL_VARIANCE * count / (count - 1) * np.square(sums).sum() / len(changes) ** 2
    # Where no group differs from the others the variance is 0, though one group more might have.
    return max(float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.sqrt(variance)), 1 / count)
