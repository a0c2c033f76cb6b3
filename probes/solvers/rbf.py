"""One RBF support vector machine: libsvm on a kernel that torch computes, or cuML."""

import numpy as np
import torch
from torch import Tensor

from slidewise.kernels.products import products
from slidewise.probes.solvers import rapids
from slidewise.probes.solvers.logistic import moments

MAX_TRAIN_ROWS = {"libsvm": 20_000, "cuml": 200_000}  # libsvm's kernel then takes 3.2 GB
BLOCK_ROWS = 1024


def fit_predict(
    train: Tensor, labels: np.ndarray, test: Tensor, classes: int, c: float, cuml: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Each test row's class by one-against-one votes, and its (classes,) scores. Gamma is scikit-learn's `scale`."""
    from sklearn.svm import SVC

    centre = train.median(0).values
    train = train - centre
    test = test - centre
    mean, scale = (each.float() for each in moments(train, train.new_ones((1, len(train)), dtype=torch.bool)))
    train = train.sub_(mean).mul_(scale)
    test = test.sub_(mean).mul_(scale)
    gamma = 1 / max(1, int(scale.count_nonzero()))
    if cuml:
        model = rapids.svc(c, gamma).fit(train.cpu().numpy(), labels)
        decisions = np.asarray(model.decision_function(test.cpu().numpy()))
    else:
        model = SVC(C=c, kernel="precomputed").fit(_kernel(train, train, gamma), labels)
        decisions = np.concatenate([model.decision_function(_kernel(b, train, gamma)) for b in test.split(BLOCK_ROWS)])

    seen = np.unique(labels)
    if len(seen) == 2:
        decisions = decisions.reshape(-1, 1) * [-1, 1]
    votes = decisions if len(seen) == 2 else decisions.round()  # a decision is votes, and under a third of confidence
    scores = np.full((len(test), classes), decisions.min() - 1)
    scores[:, seen] = decisions
    return seen[votes.argmax(1)], scores


def _kernel(rows: Tensor, train: Tensor, gamma: float) -> np.ndarray:
    kernel = torch.empty(len(rows), len(train), dtype=torch.float64)
    lengths = train.norm(dim=1).square()
    for block, out in zip(rows.split(BLOCK_ROWS), kernel.split(BLOCK_ROWS), strict=True):
        distances = products(block, train).mul_(-2).add_(lengths).add_(block.square().sum(1, keepdim=True))
        out.copy_(distances.clamp_(min=0).mul_(-gamma).exp_())
    return kernel.numpy()
