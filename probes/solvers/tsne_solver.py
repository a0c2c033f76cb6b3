"""t-SNE (van der Maaten and Hinton 2008) in torch, with sparse attraction and repulsion on a grid."""

import math
from functools import lru_cache

import numpy as np
import torch
from scipy import fft, sparse
from torch import Tensor

from slidewise.kernels.topk import top_k
from slidewise.probes.solvers.settings import Tsne

EXAGGERATION = 12.0
EARLY_ITERATIONS = 250
MOMENTUM = 0.8
MAX_STEP = 5.0
SEGMENT = 32  # a point's neighbours are stored in runs of this many, so that every run has one shape
SEGMENTS_AT_ONCE = {"cpu": 4096, "cuda": 1 << 22}
EXACT_POINTS = 800  # up to here, all pairs cost less than a grid
NODE_SPACING = 1 / 3
GRID_NODES = (48, 1024)


def learning_rate(count: int) -> float:
    """For a gradient without its factor of 4."""
    return max(count / EXAGGERATION, min(count, 200))


def lay_out(features: Tensor, settings: Tsne, seed: int) -> np.ndarray:
    """(N, D) -> (N, 2), by the distances between L2-normalised rows."""
    attraction = Attraction(affinities(features, settings.perplexity), features.device)
    points = 1e-4 * torch.randn(2, len(features), generator=torch.Generator().manual_seed(seed)).to(features.device)
    velocity = torch.zeros_like(points)
    gains = torch.ones_like(points)
    repulsion = exact_repulsion if len(features) <= EXACT_POINTS else grid_repulsion
    for iteration in range(settings.iterations):
        gradient = attraction(points) * (EXAGGERATION if iteration < EARLY_ITERATIONS else 1) - repulsion(points)
        gains = torch.where(gradient * velocity < 0, gains + 0.2, gains * 0.8).clamp(min=0.01)
        velocity = MOMENTUM * velocity - learning_rate(len(features)) * gains * gradient
        velocity *= (MAX_STEP / velocity.square().sum(0).sqrt()).clamp(max=1)
        points += velocity
        points -= points.mean(1, keepdim=True)
    return points.T.cpu().numpy()


def affinities(features: Tensor, perplexity: float) -> sparse.csr_array:
    """The symmetric P over each point's 3 x perplexity nearest. It sums to 1."""
    count = len(features)
    own = torch.arange(len(features))
    cosines, neighbours = top_k(features, features, min(count - 1, int(3 * perplexity)), (own, own), "torch")
    distances = cosines[:, :1] - cosines
    distances /= distances.mean(1, keepdim=True).clamp(min=1e-20)
    log_precision = distances.new_zeros(count, 1)
    for halving in range(24):
        conditional = (-distances * log_precision.exp()).softmax(1)
        too_flat = torch.special.entr(conditional).sum(1, keepdim=True) > math.log(perplexity)
        log_precision += torch.where(too_flat, 8.0, -8.0) / 2**halving
    starts = np.arange(count + 1) * neighbours.shape[1]
    one_way = sparse.csr_array(
        (conditional.cpu().numpy().ravel(), neighbours.cpu().numpy().ravel(), starts), (count, count)
    )
    return (one_way + one_way.T) / (2 * count)


class Attraction:
    """Points (2, N) -> the sum over j of p_ij w_ij (y_i - y_j), with w = 1 / (1 + distance squared)."""

    def __init__(self, joint: sparse.csr_array, device: torch.device) -> None:
        degrees = np.diff(joint.indptr)
        self.runs = torch.as_tensor(runs := -(-degrees // SEGMENT), device=device)
        slots = np.arange(joint.nnz) + np.repeat((runs.cumsum() - runs) * SEGMENT - joint.indptr[:-1], degrees)
        weights = np.zeros(runs.sum() * SEGMENT, np.float32)
        others = np.zeros(runs.sum() * SEGMENT, np.int64)
        weights[slots], others[slots] = joint.data, joint.indices
        tables = np.repeat(np.arange(len(runs)), runs), others.reshape(-1, SEGMENT), weights.reshape(-1, SEGMENT)
        parts = (torch.as_tensor(table, device=device).split(SEGMENTS_AT_ONCE[device.type]) for table in tables)
        self.blocks = list(zip(*parts, strict=True))

    def __call__(self, points: Tensor) -> Tensor:
        sums = []
        for owners, others, weights in self.blocks:
            dx, dy = (axis.expand(len(others), -1).gather(1, others).sub_(axis[owners, None]) for axis in points)
            pull = weights / dx.square().addcmul_(dy, dy).add_(1)
            sums.append(torch.stack([dx.mul_(pull).sum(1), dy.mul_(pull).sum(1)], 1))
        return -torch.segment_reduce(torch.cat(sums), "sum", lengths=self.runs).T


def exact_repulsion(points: Tensor) -> Tensor:
    """(2, N): the sum over j of w_ij squared (y_i - y_j), over the sum of all w."""
    dx, dy = (axis[:, None] - axis for axis in points)
    kernel = dx.square().addcmul_(dy, dy).add_(1).reciprocal_().fill_diagonal_(0)
    total = kernel.sum()
    kernel.square_()
    return torch.stack([dx.mul_(kernel).sum(1), dy.mul_(kernel).sum(1)]) / total


def grid_repulsion(points: Tensor) -> Tensor:
    """The same, with each point spread over its 3 x 3 nearest nodes and summed by FFT (Linderman et al. 2019)."""
    shifted = points - points.amin(1, keepdim=True)
    span = max(float(shifted.max()), 1e-12)
    spacing = min(max(NODE_SPACING, span / GRID_NODES[1]), span / GRID_NODES[0])
    spacing = NODE_SPACING * 2 ** (math.floor(4 * math.log2(spacing / NODE_SPACING)) / 4)  # in steps, to reuse spectra
    nodes = 8 * fft.next_fast_len(int(span / spacing + 4) // 8 + 1, real=True)
    nearest = (shifted / spacing).round()
    offset = shifted / spacing - nearest
    along = torch.stack([offset * (offset - 1) / 2, 1 - offset**2, offset * (offset + 1) / 2], 1)  # (2, 3, N)
    places = nearest.long()[:, None] + torch.arange(3, device=points.device)[:, None]
    shares = (along[0, :, None] * along[1]).flatten(0, 1)  # (9, N)
    cells = (places[0, :, None] * nodes + places[1]).flatten(0, 1)

    density = points.new_zeros(nodes**2).index_add_(0, cells.flatten(), shares.flatten())
    spectra, near = _kernels(nodes, spacing, points.device)
    spectrum = torch.fft.rfft2(density.view(nodes, nodes), (2 * nodes, 2 * nodes))
    fields = torch.fft.irfft(torch.fft.ifft(spectra * spectrum, dim=1)[:, :nodes])[..., :nodes].flatten(1)
    total = fields[0] @ density - (shares * (near @ shares)).sum()  # less each point's effect on itself
    return torch.stack([(field.take(cells) * shares).sum(0) for field in fields[1:]]) / total


@lru_cache(2)
def _kernels(nodes: int, spacing: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The spectra of w, w squared dx and w squared dy; and w among a point's own nine nodes."""
    steps = torch.fft.fftfreq(2 * nodes, 1 / (2 * nodes * spacing), device=device)
    kernel = 1 / (1 + steps[:, None] ** 2 + steps**2)
    own = torch.cartesian_prod(steps[:3], steps[:3])
    spectra = torch.fft.rfft2(torch.stack([kernel, kernel**2 * steps[:, None], kernel**2 * steps]))
    return spectra, 1 / (1 + (own[:, None] - own).square().sum(2))
