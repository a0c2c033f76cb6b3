"""Run an encoder on a GPU: folded, in half precision, compiled, and replayed as a CUDA graph of one shape."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from slidewise.engine.encoders.folding import fold_batch_norms
from slidewise.engine.encoders.load import Encoder

CHECKED_TILES = 8
MIN_COSINE = 0.9997  # on the tiles checked, which leaves room for the others to keep 0.999
FLOAT32_BATCH = 32
WARM_UP_RUNS = 3


class HalfEncoder:
    """Falls back on float32 for a batch that overflows, and for good once float16 proves too coarse."""

    def __init__(self, encoder: Encoder, device: torch.device, batch: int, compile: bool) -> None:
        self.on_gpu, self.half_is_faithful = device.type == "cuda", True
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # float32 is the reference here, and TF32 is no finer than float16
        self.full = encoder.module.to(device)
        half = fold_batch_norms(copy.deepcopy(self.full)).half().to(memory_format=torch.channels_last)
        self.half = torch.compile(half, dynamic=False) if compile else half
        self.input = torch.zeros(batch, encoder.size, encoder.size, 3, dtype=torch.half, device=device).permute(
            0, 3, 1, 2
        )
        if self.on_gpu:
            self.graph = torch.cuda.CUDAGraph()
            with torch.no_grad():
                for _ in range(WARM_UP_RUNS):
                    self.half(self.input)
                with torch.cuda.graph(self.graph):
                    self.output = self.half(self.input)
        torch.backends.cudnn.benchmark = False  # the graph has its kernels, and float32 batches come in any size

    def launch(self, inputs: Tensor, check: bool) -> Callable[[], tuple[np.ndarray, str]]:
        """Queue (n, 3, S, S) float16. The function returned waits for (n, D) float32, and names the precision."""
        if not self.half_is_faithful:
            return lambda: (self.in_float32(inputs).cpu().numpy(), "float32")
        self.input[: len(inputs)] = inputs
        if self.on_gpu:
            self.graph.replay()
        else:
            self.output = self.half(self.input)
        features = self.output[: len(inputs)].float()
        verdict = features.isfinite().all()
        rows = slice(None, None, -(-len(inputs) // CHECKED_TILES))
        worst = cosine_similarity(features[rows], self.in_float32(inputs[rows])).min() if check else verdict.float()
        # Copies to the host that do not block land in pinned memory, which torch reuses.
        features, verdict, worst = (tensor.to("cpu", non_blocking=True) for tensor in (features, verdict, worst))
        copied = torch.get_device_module(inputs.device).Event()
        copied.record()

        def result() -> tuple[np.ndarray, str]:
            copied.synchronize()
            if verdict and worst < MIN_COSINE:
                self.half_is_faithful = False
            if verdict and self.half_is_faithful:
                return features.numpy(), "float16"
            return self.in_float32(inputs).cpu().numpy(), "float32"

        return result

    def in_float32(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.full(part.float()) for part in inputs.split(FLOAT32_BATCH)])
