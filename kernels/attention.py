"""A transformer's self-attention in float32 on one core, within windows or over all tokens.

A few queries at a time go from scores to results, so the scores never leave the cache. Swin's windows are read and
written where their tokens lie, without being shuffled.
"""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, njit
from torch import Tensor
from torch.nn import functional

from slidewise.kernels.linear import ROWS, multiply_rows
from slidewise.kernels.vector_maths import LANES, LOG2_E, broadcast, exp2, highest, load, maximum, store, total, zeros

uint64: Any = numba.uint64  # unsigned indices spare the test for negative ones


class Windows:
    """Which tokens attend to each other, and what is added to their scores.

    Args:
        tokens: (windows, N): the number of each token, once.
        bias: (windows, heads, N queries, N keys). Any axis but the last may have length 1.
    """

    def __init__(self, tokens: Tensor, bias: Tensor) -> None:
        self.tokens = tokens.contiguous().numpy()
        # The keys fill whole vectors, and those past the end get no weight.
        padded = functional.pad(bias.float() * float(LOG2_E), (0, -tokens.shape[1] % LANES), value=-math.inf)
        self.bias = padded.contiguous().numpy()


@cache
def _one_window(count: int) -> Windows:
    return Windows(torch.arange(count)[None], torch.zeros(1, 1, 1, count))


def attend(qkv: Tensor, heads: int, windows: Windows | None = None, first_only: bool = False) -> Tensor:
    """(B, N, 3 * C) -> (B, N, C): softmax(q k / sqrt(C / heads) + bias) v for each head.

    Args:
        qkv: Each token's query, key and value, and within each of them one head after another.
        heads: How many there are.
        windows: By default, all the tokens are one window, with no bias.
        first_only: Give only the first token's result, as (B, 1, C). It cannot be used with `windows`.
    """
    batch, count, _ = qkv.shape
    if windows is None:
        windows = _one_window(count)
    elif first_only or windows.tokens.size != count:
        raise RuntimeError(f"These windows are for all of {windows.tokens.size} tokens.")
    by_head = qkv.detach().float().contiguous().unflatten(2, (3, heads, -1))
    out = torch.empty(batch, 1 if first_only else count, *by_head.shape[3:], dtype=torch.float32)
    _attend(by_head.numpy(), windows.tokens, windows.bias, out.numpy())
    return out.flatten(2)


@njit(nogil=True, cache=True)
def _attend(qkv: np.ndarray, windows: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """(B, N, 3, heads, D) -> `out`, (B, N or 1, heads, D)."""
    batch, _, _, heads, depth = qkv.shape
    count = windows.shape[1]
    query_count = min(count, out.shape[1])
    padded_count = count + -count % LANES
    padded_depth = depth + -depth % LANES
    queries = zeros(query_count, depth)
    keys = zeros(padded_count * depth // LANES, LANES)  # in panels of LANES tokens
    values = zeros(padded_depth * padded_count // LANES, LANES)  # in panels of LANES channels
    scores = zeros(ROWS, padded_count)
    shares = zeros(ROWS, LANES)
    results = zeros(ROWS, padded_depth)

    for tile, window, head in np.ndindex(batch, len(windows), heads):
        _gather(qkv, tile, windows, window, head, queries, keys, values)
        first_bias_row = ((window % len(bias)) * bias.shape[1] + head % bias.shape[1]) * bias.shape[2]
        for top in range(0, query_count, ROWS):
            for key in range(0, padded_count, LANES):
                for row, sums in enumerate(multiply_rows(queries, top, depth, keys, key * depth)):
                    bias_row = first_bias_row + min(top + row, bias.shape[2] - 1)
                    store(scores, row * padded_count + key, sums + load(bias, bias_row * padded_count + key))
            _exponentiate(scores, shares)
            for channel in range(0, padded_depth, LANES):
                for row, sums in enumerate(multiply_rows(scores, 0, count, values, channel * padded_count)):
                    store(results, row * padded_depth + channel, sums * load(shares, row * LANES))
            for row in range(min(ROWS, query_count - top)):
                token = uint64(windows[window, top + row])
                for d in range(depth):
                    out[uint64(tile), token, uint64(head), d] = results[row, d]


@njit(forceinline=True)
def _gather(
    qkv: np.ndarray,
    tile: int,
    windows: np.ndarray,
    window: int,
    head: int,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
) -> None:
    """Lay out one head of one window for the products. Queries are scaled so that the softmax can use powers of 2."""
    count = windows.shape[1]
    padded_count = count + -count % LANES
    depth = qkv.shape[4]
    scale = float32(LOG2_E / math.sqrt(depth))
    for row in range(count):
        token = uint64(windows[window, row])
        if row < len(queries):
            for d in range(depth):
                queries[row, d] = qkv[uint64(tile), token, 0, uint64(head), d] * scale
        for d in range(depth):
            keys[uint64(row // LANES * depth + d), row % LANES] = qkv[uint64(tile), token, 1, uint64(head), d]
        value = (((tile * qkv.shape[1] + windows[window, row]) * 3 + 2) * qkv.shape[3] + head) * depth
        for first in range(0, depth - LANES + 1, LANES):
            store(values, first * padded_count + row * LANES, load(qkv, value + first))
        for d in range(depth - depth % LANES, depth):
            values[uint64(d // LANES * padded_count + row), d % LANES] = qkv[uint64(tile), token, 2, uint64(head), d]


@njit(forceinline=True)
def _exponentiate(scores: np.ndarray, shares: np.ndarray) -> None:
    """In place: the softmax of each row, but for its factor, which goes into `shares`."""
    width = scores.shape[1]
    for row in range(ROWS):
        largest = load(scores, row * width)
        for at in range(row * width, (row + 1) * width, LANES):
            largest = maximum(largest, load(scores, at))
        store(shares, row * LANES, highest(largest))
    for row in range(ROWS):
        largest = load(shares, row * LANES)
        sums = broadcast(0)
        for at in range(row * width, (row + 1) * width, LANES):
            weights = exp2(load(scores, at) - largest)
            store(scores, at, weights)
            sums += weights
        store(shares, row * LANES, broadcast(1) / total(sums))
