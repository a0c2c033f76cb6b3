"""The losses. Rows are float32, and of unit length unless it is said otherwise.

b is this process's batch and B everyone's; the mean of the processes' losses is the loss of the whole batch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from slidewise.engine.training import ranks


def local_indices(gathered: Tensor) -> Tensor:
    """(b,): where this process's rows lie among gathered ones."""
    return ranks.local_rows(torch.arange(len(gathered), device=gathered.device))


def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """SimCLR (Chen et al. 2020): each of 2b views picks its partner from the other 2B - 1."""
    firsts = ranks.gather(first)
    seconds = ranks.gather(second)
    indices = local_indices(firsts)
    selves = torch.cat([indices, indices + len(firsts)])
    partners = torch.cat([indices + len(firsts), indices])
    logits = torch.cat([first, second]) @ torch.cat([firsts, seconds]).T / temperature
    return F.cross_entropy(logits.scatter(1, selves[:, None], -torch.inf), partners)


def queue_info_nce(queries: Tensor, keys: Tensor, negatives: Tensor, same_image: Tensor, temperature: float) -> Tensor:
    """MoCo (He et al. 2020): each query picks its key from (K, D) negatives, less those where (b, K) `same_image`."""
    positive = (queries * keys).sum(1, keepdim=True)
    logits = torch.cat([positive, (queries @ negatives.T).masked_fill(same_image, -torch.inf)], 1) / temperature
    return -logits.log_softmax(1)[:, 0].mean()


def batch_info_nce(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """MoCo v3 (Chen et al. 2021), one direction: each query picks its key from the batch's."""
    keys = ranks.gather(keys)
    return F.cross_entropy(queries @ keys.T / temperature, local_indices(keys))


def srcl_loss(queries: Tensor, keys: Tensor, extras: Tensor, present: Tensor, temperature: float) -> Tensor:
    """SRCL (Wang et al. 2022), one direction: (b, S, D) `extras` are positives too, where (b, S) `present`."""
    keys = ranks.gather(keys)
    batch = queries @ keys.T / temperature
    extra = ((queries[:, None] * extras).sum(2) / temperature).masked_fill(~present, -torch.inf)
    positives = torch.cat([batch.gather(1, local_indices(keys)[:, None]), extra], 1)
    return (torch.cat([batch, extra], 1).logsumexp(1) - positives.logsumexp(1)).mean()


def negative_cosine(predictions: Tensor, targets: Tensor) -> Tensor:
    """SimSiam (Chen and He 2021) and BYOL (Grill et al. 2020). No gradient reaches the targets."""
    return -(predictions * targets.detach()).sum(1).mean()


def barlow_twins_loss(first: Tensor, second: Tensor, off_diagonal: float) -> Tensor:
    """Barlow Twins (Zbontar et al. 2021), on raw projections.

    The (D, D) correlations are never formed: the sum of their squares is that of the product of two (B, B) matrices.
    """
    first, second = (F.batch_norm(ranks.gather(z), None, None, training=True) for z in (first, second))
    diagonal = (first * second).mean(0)
    squares = ((first @ first.T) * (second @ second.T)).sum() / len(first) ** 2
    return (1 - diagonal).square().sum() + off_diagonal * (squares - diagonal.square().sum())


@torch.no_grad()
def sinkhorn(
    scores: Tensor, counted: Tensor, epsilon: float = 0.05, iterations: int = 3, *, local: bool = False
) -> Tensor:
    """SwAV's codes (Caron et al. 2020), (n, K): the rows where (n,) `counted` share the prototypes equally.

    If the rows are `local`, they share the prototypes with those of the other processes.
    """
    codes = (scores / epsilon).exp()
    for _ in range(iterations):  # constant factors are left out, since the last step removes them
        totals = counted.float() @ codes
        codes /= ranks.mean(totals) if local else totals
        codes /= codes.sum(1, keepdim=True)
    return codes


def cross_view(targets: Sequence[Tensor], logits: Sequence[Tensor]) -> Tensor:
    """SwAV and DINO (Caron et al. 2021): every view predicts the (b, K) target of each global view but itself."""
    logs = [view.log_softmax(1) for view in logits]
    every = torch.stack(logs).sum(0)
    total = torch.stack([(target * (logs[i] - every)).sum(1).mean() for i, target in enumerate(targets)]).sum()
    return total / (len(targets) * (len(logits) - 1))


def ibot_loss(targets: Tensor, logits: Tensor, weights: Tensor) -> Tensor:
    """iBOT (Zhou et al. 2022): each of M hidden tokens predicts its (M, K) target, with one of (M,) weights."""
    return F.cross_entropy(logits, targets, reduction="none") @ weights


def koleo_loss(features: Tensor, epsilon: float = 1e-8) -> Tensor:
    """KoLeo (Sablayrolles et al. 2019), on raw features: each of b rows repels its nearest among all B."""
    rows = F.normalize(features, eps=epsilon)
    every = ranks.gather(rows)
    cosines = (rows @ every.T).detach().scatter(1, local_indices(every)[:, None], -torch.inf)
    distances = F.pairwise_distance(rows, every.index_select(0, cosines.argmax(1)), eps=epsilon)
    return -(distances + epsilon).log().mean()
