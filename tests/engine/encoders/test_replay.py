"""The encoder's form for a GPU: one graph, and its fall-backs on float32."""

import copy
from dataclasses import replace

import pytest
import torch
from conftest import DEVICES, QUICK_ENCODER, needs
from simulated_gpu import GPU, simulated_gpu
from torch import nn

from slidewise.engine.encoders.cuda.replay import HalfEncoder
from slidewise.engine.encoders.folding import fold_batch_norms
from slidewise.engine.encoders.load import load_encoder


def tiles(count, size, seed=1):
    return torch.randn(count, size, size, 3, generator=torch.Generator().manual_seed(seed)).permute(0, 3, 1, 2)


class Pooled(nn.Module):
    """The mean of each channel, by way of `offset` and `gain`, which cancel out in exact arithmetic."""

    def __init__(self, gain=1.0, offset=0.0):
        super().__init__()
        self.gain = gain
        self.offset = offset

    def forward(self, x):
        return (x.mean((2, 3)) * self.gain + self.offset - self.offset) / self.gain


def half_encoder(module, device, compile=False):
    return HalfEncoder(replace(load_encoder(QUICK_ENCODER), module=module, size=8), torch.device(device), 4, compile)


def encode_slide(encoder, *batches, in_float32=False):
    notes = []
    slide = encoder.for_slide(notes, in_float32)
    results = [wait() for wait in [slide.launch(batch) for batch in batches]]
    for batch, result in zip(batches, results, strict=True):
        tolerance = {"rel": 1e-5, "abs": 1e-4} if result.precision == "float32" else {"rel": 0.01, "abs": 0.01}
        assert result.rows == pytest.approx(batch.float().mean((2, 3)).cpu().numpy(), **tolerance)
    return [result.precision for result in results], notes


@pytest.mark.parametrize("device", DEVICES)
def test_a_slide_that_asks_for_float32_gets_it_and_the_next_does_not(device):
    encoder = half_encoder(Pooled(), device)
    batch = (tiles(3, 8) + 1).half().to(device)
    assert encode_slide(encoder, batch, batch, in_float32=True) == (["float32"] * 2, [])
    assert encode_slide(encoder, batch) == (["float16"], [])


@pytest.mark.parametrize("device", DEVICES)
def test_a_later_batch_that_overflows_float16_is_redone_alone(device):
    encoder = half_encoder(Pooled(gain=1000), device)
    small, large = ((tiles(3, 8) + level).half().to(device) for level in (1, 100))
    precisions, (note,) = encode_slide(encoder, small, large, small, large)
    assert precisions == ["float16", "float32", "float16", "float32"]
    assert "redid some batches in float32" in note
    precisions, (note,) = encode_slide(encoder, large, small)  # a first batch that overflows has checked nothing
    assert precisions == ["float32", "float32"]
    assert "overflowed" in note


@pytest.mark.parametrize("device", DEVICES)
def test_float16_that_is_too_coarse_for_one_slide_is_dropped_for_that_slide_only(device):
    encoder = half_encoder(Pooled(offset=500), device)
    faint, strong = ((tiles(4, 8) + level).half().to(device) for level in (0, 100))
    precisions, (note,) = encode_slide(encoder, faint, strong)
    assert precisions == ["float32", "float32"]
    assert "ran in float32, which is slower, because float16 kept a cosine of only" in note
    assert encode_slide(encoder, strong, strong) == (["float16", "float16"], [])


class Float32Only(Pooled):
    def forward(self, x):
        return super().forward(x) @ torch.eye(3, device=x.device)


class Waiting(Pooled):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else None


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own tests run instead")
@pytest.mark.parametrize(
    ("module", "precision", "replayed", "said"),
    [(Pooled(), "float16", True, 0), (Waiting(), "float16", False, 1), (Float32Only(), "float32", True, 1)],
)
def test_a_users_network_runs_even_where_it_cannot_be_recorded_or_halved(module, precision, replayed, said):
    needs("triton")
    with simulated_gpu() as card:
        encoder = half_encoder(module, GPU)
        encoder.for_slide(None)  # a decoder's trial, which nobody hears of
        precisions, notes = encode_slide(encoder, *((tiles(3, 8, seed) + 1).half().to(GPU) for seed in range(2)))
        assert not encode_slide(encoder, (tiles(1, 8) + 1).half().to(GPU))[1]
    assert (precisions, bool(card.replays), len(notes)) == ([precision] * 2, replayed, said)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet18", "ctranspath", "timm:test_vit", "timm:test_convnext", "timm:test_efficientnet"]
)
@torch.no_grad()
def test_each_family_of_encoder_compiles_as_one_graph(name):
    encoder = load_encoder(f"{name}@random")
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return lambda *_: [torch.zeros(1, encoder.width)]

    half = fold_batch_norms(encoder.module).half().to(memory_format=torch.channels_last)
    torch.compiler.reset()
    torch.compile(half, backend=count, dynamic=False, fullgraph=True)(tiles(1, encoder.size).half())
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet50", "ctranspath"])
def test_200_queued_replays_equal_the_same_batches_one_at_a_time(name):
    encoder = load_encoder(f"{name}@random")
    plain = copy.deepcopy(encoder.module)
    notes = []
    slide = HalfEncoder(encoder, torch.device("cuda:0"), 8, compile=True).for_slide(notes)
    batches = [tiles(1 + seed % 8, encoder.size, seed).half().cuda() for seed in range(200)]
    queued = [wait() for wait in [slide.launch(batch) for batch in batches]]
    assert not notes
    for batch, result in zip(batches, queued, strict=True):
        assert result.precision == "float16"
        assert (result.rows == slide.launch(batch)().rows).all()
    assert torch.cosine_similarity(torch.from_numpy(queued[7].rows), plain(batches[7].float().cpu())).min() > 0.999
