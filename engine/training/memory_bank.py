"""Past embeddings, first in and first out, each with the id of its tile: MoCo's queue, SwAV's, and SRCL's bank."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slidewise.engine.training import ranks
from slidewise.kernels.topk import Search

NO_TILE = -1
# A bank is no longer than the data and an epoch covers more than half of the data, so it spans three epochs at most.
MOST_COPIES = 3


class MemoryBank(nn.Module):
    """Starts as random unit vectors. Every process holds the same one."""

    rows: Tensor
    ids: Tensor

    def __init__(self, max_size: int, tiles: int, batch: int, width: int) -> None:
        super().__init__()
        self.batch = batch
        self.size = max(batch, min(max_size, tiles))
        self.register_buffer("rows", F.normalize(torch.randn(self.size, width)))
        self.register_buffer("ids", torch.full((self.size,), NO_TILE))

    @torch.no_grad()
    def push(self, rows: Tensor, ids: Tensor, step: int) -> None:
        """Call it once a step. It copies, since the loss's gradient still needs the old rows."""
        indices = (step * self.batch + torch.arange(self.batch, device=rows.device)) % self.size
        self.rows = self.rows.index_copy(0, indices, ranks.gather(rows))
        self.ids[indices] = ranks.gather(ids)

    def same_image(self, ids: Tensor) -> Tensor:
        """(b, size) bool: which entries come from the same tile as each id."""
        return ids[:, None] == self.ids

    @torch.no_grad()
    def nearest(self, queries: Tensor, ids: Tensor, count: int, step: int, search: Search) -> tuple[Tensor, Tensor]:
        """(b, S) indices of the entries most like each query, and whether each is of another tile. S <= `count`."""
        filled = min(self.size, step * self.batch)
        if not filled:
            none = ids.new_empty(len(ids), 0)
            return none, none.bool()
        scores, indices = search(queries.contiguous(), self.rows[:filled], min(filled, count + MOST_COPIES))
        best = scores.masked_fill(self.ids[indices] == ids[:, None], -torch.inf).topk(min(filled, count))
        return indices.gather(1, best.indices), best.values.isfinite()
